apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: attnd-contexts
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
