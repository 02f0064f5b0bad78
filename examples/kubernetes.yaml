# Two replicas of a Hub model behind a Service. Set `image` to where you pushed the Dockerfile's image, then:
#   kubectl create secret generic rollserve --from-literal=SERVING_API_KEY=...   (optional; HF_TOKEN goes there too)
#   kubectl apply -f examples/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollserve
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: rollserve}
  template:
    metadata:
      labels: {app: rollserve}
    spec:
      # The preStop sleep, the server's 25 s for requests in progress, and time for workers to exit.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: rollserve
          image: registry.example.com/rollserve:0.1.0
          args: [serve]
          env:
            - {name: HF_MODEL_ID, value: HuggingFaceTB/SmolLM2-135M-Instruct}
            - {name: OPTION_MAX_ROLLING_BATCH_SIZE, value: "32"}
            - {name: HOME, value: /tmp} # the one writable folder
          envFrom:
            - secretRef: {name: rollserve, optional: true}
          ports:
            - {name: http, containerPort: 8080}
          # The server sizes its threads and its KV cache from these limits. For a GPU, add nvidia.com/gpu: 1.
          resources:
            limits: {cpu: "4", memory: 4Gi}
          # Up to 30 minutes to download and load. A model that cannot load ends the process at once.
          startupProbe:
            httpGet: {path: /ping, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          # /ping fails while no worker can serve, and never because the server is busy.
          readinessProbe:
            httpGet: {path: /ping, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 1
          # The server restarts its own workers, so this allows five minutes: more than the model takes to load again.
          livenessProbe:
            httpGet: {path: /ping, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 30
          # After SIGTERM the server refuses new requests, so hold that back until the Service has dropped this pod.
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: rollserve
spec:
  selector: {app: rollserve}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rollserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: rollserve}
