# Plain servers, one a GPU, that share a bucket. Create the Secret first: see secret.example.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lorakeet
spec:
  replicas: 2
  strategy:
    rollingUpdate: # replaces one pod at a time, and needs no spare GPU
      maxSurge: 0
      maxUnavailable: 1
  selector:
    matchLabels:
      app: lorakeet
  template:
    metadata:
      labels:
        app: lorakeet
    spec:
      # A Service named lorakeet would otherwise set LORAKEET_PORT to a tcp:// address.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 80 # the pause before SIGTERM, the drain, and 10 s more
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: lorakeet
          image: lorakeet # built from docker/Dockerfile; kustomization.yaml says where it was pushed
          env:
            - { name: LORAKEET_MODEL, value: openai-community/gpt2 }
            - { name: LORAKEET_STORE, value: s3://my-bucket/adapters }
            - { name: LORAKEET_DEVICE, value: cuda }
            - { name: LORAKEET_HOST, value: 0.0.0.0 }
            - { name: LORAKEET_PORT, value: "8000" }
            - { name: LORAKEET_LOG_FORMAT, value: json }
            - { name: LORAKEET_DRAIN_TIMEOUT, value: "60" }
          envFrom:
            - secretRef:
                name: lorakeet
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "2"
              memory: 16Gi
              ephemeral-storage: 40Gi # the model, --store-cache and uploads in progress
            limits:
              memory: 16Gi
              nvidia.com/gpu: 1
          startupProbe: # 15 minutes to download the model and compile kernels
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe: # a last resort: the server exits by itself when its engine dies or hangs
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # SIGTERM closes the port, so first let gateways learn that the pod is leaving
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: data, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: lorakeet
spec:
  selector:
    app: lorakeet
  ports:
    - name: http
      port: 8000
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lorakeet
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: lorakeet
