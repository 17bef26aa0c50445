apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: latentwatch
spec:
  scaleTargetRef: {name: latentwatch}
  minReplicaCount: 2
  maxReplicaCount: 8 # no more than the partitions
  triggers:
    - type: prometheus
      metadata:
        # SERVICE.NAMESPACE of your Prometheus: KEDA calls it from a namespace of its own.
        serverAddress: http://prometheus.monitoring.svc:9090
        # More replicas do not help a detector that waits for a consumer group.
        query: >-
          sum(max by (detector) (latentwatch_backlog_records)
          unless max by (detector) (latentwatch_paused) == 1)
        threshold: "50000" # records for each replica
