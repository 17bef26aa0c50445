groups:
  - name: latentwatch
    rules:
      - alert: LatentwatchDown
        expr: max(up{job="latentwatch"}) == 0 or absent(up{job="latentwatch"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica answers, so nothing is being watched.

      - alert: LatentwatchRedisUnreachable
        expr: min by (detector) (latentwatch_redis_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A replica of {{ $labels.detector }} cannot reach Redis, and refuses records.

      - alert: LatentwatchFallingBehind
        expr: max by (detector) (latentwatch_backlog_age_seconds) > 30
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Records of {{ $labels.detector }} wait over 30 seconds. Add replicas.

      - alert: LatentwatchPaused
        expr: max by (detector, group) (latentwatch_paused) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Scoring of {{ $labels.detector }} waits for consumer group {{ $labels.group }}.

      - alert: LatentwatchRecordsLost
        expr: sum by (detector) (increase(latentwatch_records_lost_total[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Something trims or deletes the input of {{ $labels.detector }} before it is scored.

      - alert: LatentwatchRejectingRecords
        expr: |
          sum by (detector) (rate(latentwatch_records_rejected_total[5m]))
            > 0.05 * sum by (detector) (
              rate(latentwatch_records_scored_total[5m]) + rate(latentwatch_records_answered_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Many records of {{ $labels.detector }} cannot be scored.
