# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - server.yaml
  # - inference-pool.yaml
images:
  - name: lorakeet
    newName: registry.example.com/lorakeet
    newTag: 0.1.0
