apiVersion: apps/v1
kind: Deployment
metadata:
  name: attnd
spec:
  # The autoscaler sets the number of replicas.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # Cached DNS answers lack a new replica, and callers should find it before the next old one goes.
  minReadySeconds: 30
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # The drain and any hand-over, a full queue, the longest request, and time to read its reply.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      # A service whose name begins with attnd would add ATTND_* variables, which are flags.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: attnd
      containers:
        - name: attnd
          image: attnd:0.1.0
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            # A cache stays on the replica that opened it.
            - {name: ATTND_ADVERTISE, value: "$(POD_IP):50051"}
            - {name: ATTND_DRAIN_SECONDS, value: "60"}
            # Callers look the service up again when they reconnect, and so find new replicas.
            - {name: ATTND_MAX_CONNECTION_AGE_SECONDS, value: "60"}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          # The probes cannot use TLS, or a port's name.
          startupProbe:
            grpc: {port: 50052}
            periodSeconds: 2
            # On a GPU that the image has no code for, the driver first compiles the kernels.
            failureThreshold: 150
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 50052}
            periodSeconds: 10
            timeoutSeconds: 5
            # A restart loses every cache, and the server exits by itself if its device fails.
            failureThreshold: 12
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
