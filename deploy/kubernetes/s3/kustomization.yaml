# Lets either overlay save contexts in the bucket that the secret attnd-s3 names. Callers also need
# `secure`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - service-account.yaml
patches:
  - path: deployment.yaml
