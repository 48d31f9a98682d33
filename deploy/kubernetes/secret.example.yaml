# Fill in a copy outside the repository, and apply that. An empty key counts as no key.
apiVersion: v1
kind: Secret
metadata:
  name: lorakeet
type: Opaque
stringData:
  LORAKEET_API_KEY: ""
  LORAKEET_ADMIN_KEY: ""
  # Leave these two out where pods get their credentials from the cloud.
  AWS_ACCESS_KEY_ID: ""
  AWS_SECRET_ACCESS_KEY: ""
