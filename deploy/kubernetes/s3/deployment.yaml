apiVersion: apps/v1
kind: Deployment
metadata:
  name: attnd
spec:
  template:
    spec:
      serviceAccountName: attnd
      containers:
        - name: attnd
          # ATTND_DATA, and the AWS_* variables.
          envFrom:
            - secretRef: {name: attnd-s3}
          env:
            # Open caches are handed over after this, so callers need no time to save them.
            - {name: ATTND_DRAIN_SECONDS, value: "5"}
          volumeMounts:
            - {name: spill, mountPath: /var/tmp}
      volumes:
        # Pages that are pushed out of memory come back from here, and not from the bucket.
        - name: spill
          emptyDir: {}
