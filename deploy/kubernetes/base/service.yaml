apiVersion: v1
kind: Service
metadata:
  name: latentwatch
spec:
  selector: {app: latentwatch}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: latentwatch
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: latentwatch}
