# Runs attnd for an InferenceService with the model format attnd. There are no weights, so the
# service needs no storageUri.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: attnd
spec:
  supportedModelFormats:
    - {name: attnd, autoSelect: true}
  protocolVersions: [grpc-v2]
  annotations:
    prometheus.kserve.io/port: "9464"
    prometheus.kserve.io/path: /metrics
  containers:
    - name: kserve-container
      image: attnd:0.1.0
      # Knative allows one port, whose name says that it speaks HTTP/2.
      ports:
        - {name: h2c, containerPort: 50051, protocol: TCP}
      readinessProbe:
        grpc: {port: 50051}
      resources:
        requests: {cpu: "8", memory: 16Gi}
        limits: {cpu: "8", memory: 16Gi, nvidia.com/gpu: 1}
      env:
        - {name: ATTND_DEVICE, value: "cuda:0"}
        - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
      securityContext:
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
