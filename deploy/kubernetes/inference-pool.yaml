# Optional: routing by queue, KV cache and adapter. It needs the Gateway API Inference Extension's CRDs, a Gateway
# named inference-gateway, and the extension's endpoint picker behind a Service named lorakeet-epp.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: lorakeet
spec:
  selector:
    matchLabels:
      app: lorakeet
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: lorakeet-epp
    port:
      number: 9002
    failureMode: FailOpen # any pod can serve any adapter
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: lorakeet
spec:
  parentRefs:
    - name: inference-gateway
  rules:
    # The picker reads `model` from OpenAI's request bodies. Every other route goes to the plain Service.
    - matches:
        - path: { type: Exact, value: /v1/completions }
        - path: { type: Exact, value: /v1/chat/completions }
      backendRefs:
        - { group: inference.networking.k8s.io, kind: InferencePool, name: lorakeet }
      timeouts:
        request: 0s # a stream may be long
    # With no backend, the gateway answers this itself. /metrics needs no key, and may name adapters.
    - matches:
        - path: { type: PathPrefix, value: /metrics }
    - backendRefs:
        - { name: lorakeet, port: 8000 }
      timeouts:
        request: 0s
