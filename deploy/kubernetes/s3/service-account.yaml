# On EKS, its annotation eks.amazonaws.com/role-arn gives the pods a web identity in place of keys.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: attnd
