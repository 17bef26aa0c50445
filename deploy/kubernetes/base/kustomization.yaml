# Needs a Redis, the image in your registry, a secret and the model:
#   kubectl create secret generic latentwatch --from-literal=LATENTWATCH_REDIS_URL=... \
#     --from-literal=LATENTWATCH_API_TOKEN=... --from-literal=LATENTWATCH_ADMIN_TOKEN=...
#   kubectl create configmap latentwatch-models --from-file=pumps.onnx
# A ConfigMap holds 1 MiB. Put a larger model in the image, or on a volume.
resources: [deployment.yaml, service.yaml]
images:
  - {name: latentwatch, newName: registry.example.com/latentwatch, newTag: cpu}
