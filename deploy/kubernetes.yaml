# Two replicas with a GPU each. docs/serving.md has the steps.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: diffloom
spec:
  replicas: 2
  selector:
    matchLabels: {app: diffloom}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # An update then needs no spare GPU.
  template:
    metadata:
      labels: {app: diffloom}
    spec:
      # Draining, and then the longest that the accepted requests may take.
      terminationGracePeriodSeconds: 600
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: diffloom
          image: diffloom:cuda
          args:
            - --config=/config/models.yaml
            - --keys=/secrets/keys.txt
            - --files=/files
            - --drain=15
            - --log-format=json
          env:
            - {name: FORWARDED_ALLOW_IPS, value: "*"}
            - name: DIFFLOOM_METRICS_KEY
              valueFrom:
                secretKeyRef: {name: diffloom, key: metrics-key, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          # The port opens only when the first model is loaded, which may begin with a download.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            tcpSocket: {port: http}
            periodSeconds: 20
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: shared, mountPath: /cache, subPath: cache}
            - {name: shared, mountPath: /files, subPath: files}
            - {name: shared, mountPath: /loras, subPath: loras}
      volumes:
        - name: config
          configMap: {name: diffloom}
        - name: secrets
          secret: {secretName: diffloom}
        - name: shared
          persistentVolumeClaim: {claimName: diffloom}
---
apiVersion: v1
kind: Service
metadata:
  name: diffloom
spec:
  selector: {app: diffloom}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: diffloom
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: diffloom
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: diffloom}
