# The image built with `--target cuda`, on nodes that run NVIDIA's device plugin.
resources: [../base]
images:
  - {name: registry.example.com/latentwatch, newTag: cuda}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: latentwatch
      spec:
        strategy: # an old pod stops first, so a rollout needs no spare GPU
          rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: latentwatch
                resources:
                  limits: {nvidia.com/gpu: 1, memory: 4Gi}
