apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: attnd
spec:
  predictor:
    # Or the services that KServe names after this would add ATTND_* variables, which are flags.
    enableServiceLinks: false
    model:
      modelFormat: {name: attnd}
      # Without this, KServe looks for a runtime of its v1 protocol, and finds none.
      protocolVersion: grpc-v2
