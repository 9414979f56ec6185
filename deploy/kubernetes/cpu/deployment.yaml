apiVersion: apps/v1
kind: Deployment
metadata:
  name: attnd
spec:
  template:
    spec:
      containers:
        - name: attnd
          resources:
            requests: {cpu: "4", memory: 6Gi}
            limits: {memory: 6Gi}
          env:
            - {name: ATTND_DEVICE, value: cpu}
            # With no CPU limit, the default would be every processor of the node.
            - name: ATTND_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
