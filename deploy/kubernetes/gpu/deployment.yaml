apiVersion: apps/v1
kind: Deployment
metadata:
  name: attnd
spec:
  # An extra pod would wait for ever in a cluster with no spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: attnd
          resources:
            requests: {cpu: "8", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          env:
            # Unlike auto, this fails if the GPU is not usable.
            - {name: ATTND_DEVICE, value: "cuda:0"}
            # For clusters that mount the driver here without telling the dynamic linker.
            - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
