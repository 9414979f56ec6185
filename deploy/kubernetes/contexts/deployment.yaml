apiVersion: apps/v1
kind: Deployment
metadata:
  name: attnd
spec:
  template:
    spec:
      # The image's group, which can then write to the volume.
      securityContext: {fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: attnd
          env:
            # Open caches are handed over after this, so callers need no time to save them.
            - {name: ATTND_DRAIN_SECONDS, value: "5"}
          volumeMounts:
            - {name: contexts, mountPath: /data}
      volumes:
        - name: contexts
          persistentVolumeClaim: {claimName: attnd-contexts}
