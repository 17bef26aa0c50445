apiVersion: apps/v1
kind: Deployment
metadata:
  name: latentwatch
spec:
  replicas: 2
  selector:
    matchLabels: {app: latentwatch}
  template:
    metadata:
      labels: {app: latentwatch}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: latentwatch
          image: latentwatch
          args: [serve, /models/pumps.onnx]
          env:
            - {name: LATENTWATCH_PARTITIONS, value: "8"} # the most replicas that can share scoring
          envFrom:
            - secretRef: {name: latentwatch}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 3
          lifecycle:
            preStop: # until the Service has stopped sending requests here
              exec: {command: [sleep, "3"]}
          resources:
            requests: {cpu: "1", memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
      volumes:
        - name: models
          configMap: {name: latentwatch-models}
