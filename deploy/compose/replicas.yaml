# Two replicas that share saved contexts through SeaweedFS, and ten minutes of conversations. Nothing
# here asks who is calling, so no port is published: callers join this network and use attnd:50051.
name: attnd-replicas

x-attnd: &attnd
  image: attnd:0.1.0
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-keys: &keys
  AWS_ACCESS_KEY_ID: attnd
  AWS_SECRET_ACCESS_KEY: ${ATTND_S3_SECRET:-for-this-example-only}

x-settings: &settings
  <<: *keys
  AWS_ENDPOINT_URL: http://seaweedfs:8333
  ATTND_DATA: s3://attnd/contexts
  ATTND_PUBLIC_CONTEXTS: "1"
  ATTND_CACHE_MEMORY: 1GiB
  ATTND_DRAIN_SECONDS: "5"

x-replica: &replica
  <<: *attnd
  # For the pages that spill.
  volumes: [/var/tmp]
  # The name has the addresses of both.
  networks:
    default: {aliases: [attnd]}
  depends_on:
    bucket: {condition: service_completed_successfully}
  # The drain, the hand-over, a full queue, the longest request, and time to read its reply.
  stop_grace_period: 120s
  restart: unless-stopped

services:
  attnd-1:
    <<: *replica
    build: ../..
    environment: {<<: *settings, ATTND_ADVERTISE: "attnd-1:50051"}

  attnd-2:
    <<: *replica
    environment: {<<: *settings, ATTND_ADVERTISE: "attnd-2:50051"}

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    entrypoint: [weed]
    command: [server, -dir=/data, -ip=seaweedfs, -s3, -master.peers=none, -master.telemetry=false,
              -master.volumeSizeLimitMB=1024, -volume.max=0]
    environment: *keys
    volumes: ["bucket:/data"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://seaweedfs:8333/healthz"]
      interval: 2s
      retries: 60
    restart: unless-stopped

  bucket:
    image: chrislusf/seaweedfs:4.18
    entrypoint: [sh, -c]
    # SeaweedFS holds writes back for its first 15 s.
    command: ["sleep 15; echo s3.bucket.create -name attnd | weed shell -master=seaweedfs:9333"]
    depends_on:
      seaweedfs: {condition: service_healthy}

  load:
    <<: *attnd
    entrypoint: [attnd-load]
    command: [--preset=chat, --concurrency=4, --seconds=600, --verify=0.1]
    environment:
      ATTND_ADDRESS: attnd:50051
    healthcheck:
      disable: true
    depends_on:
      attnd-1: {condition: service_healthy}
      attnd-2: {condition: service_healthy}

volumes:
  bucket:
