# One image for GPUs and CPUs. The server has the CUDA runtime linked in, and the container runtime
# brings the driver, so no CUDA base image is needed.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS build
# These only fetch the toolchain, which environment.yml pins.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
ARG ATTND_CUDA=1
ARG ATTND_JOBS
RUN --mount=type=cache,target=/var/cache/attnd \
    ATTND_CACHE=/var/cache/attnd ./run package server \
    && mkdir /opt/attnd \
    && tar -xzf build/packages/attnd-*.tar.gz -C /opt/attnd --strip-components=1 --no-same-owner

FROM ${BASE}
COPY --from=build /opt/attnd /opt/attnd
# A slim base has no certificates, and a bucket's needs checking.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY deploy/entrypoint.sh /opt/attnd/
# A new volume takes its owner from the folder that it covers.
RUN install -d -o 65532 -g 65532 -m 700 /data
ENV PATH=/opt/attnd/bin:$PATH \
    ATTND_LISTEN=0.0.0.0:50051 \
    ATTND_HEALTH_LISTEN=0.0.0.0:50052 \
    ATTND_METRICS_LISTEN=0.0.0.0:9464 \
    NVIDIA_DRIVER_CAPABILITIES=compute
# A number, which Kubernetes can tell is not root.
USER 65532:65532
EXPOSE 50051 50052 9464
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["attnd", "--check-health", "127.0.0.1:50052"]
ENTRYPOINT ["/opt/attnd/entrypoint.sh"]
