# Scales on the backlog. Needs KEDA, and a Prometheus that scrapes the pods; put its address in
# scaled-object.yaml.
resources: [../base, scaled-object.yaml]
patches:
  - target: {kind: Deployment}
    patch: '[{"op": "remove", "path": "/spec/replicas"}]'
