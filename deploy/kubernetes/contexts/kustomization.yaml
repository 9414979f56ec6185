# Lets either overlay save contexts, on one volume that all pods share. Callers also need `secure`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - volume-claim.yaml
patches:
  - path: deployment.yaml
