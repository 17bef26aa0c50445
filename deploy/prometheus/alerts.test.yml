# promtool test rules alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: a healthy service raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="latentwatch"}', values: 1x20}
      - {series: 'latentwatch_redis_up{detector="pumps"}', values: 1x20}
      - {series: 'latentwatch_backlog_age_seconds{detector="pumps"}', values: 0x5 90 0x14}
      - {series: 'latentwatch_paused{detector="pumps"}', values: 0x20}
      - {series: 'latentwatch_records_lost_total{detector="pumps"}', values: 0x20}
      - {series: 'latentwatch_records_rejected_total{detector="pumps"}', values: 0+1x20}
      - {series: 'latentwatch_records_scored_total{detector="pumps"}', values: 0+1000x20}
      - {series: 'latentwatch_records_answered_total{detector="pumps"}', values: 0x20}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[20m])', eval_time: 20m, exp_samples: []}

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="latentwatch"}', values: 0x20}
      - {series: 'latentwatch_redis_up{detector="pumps"}', values: 0x20}
      - {series: 'latentwatch_backlog_age_seconds{detector="pumps"}', values: 0+60x20}
      - {series: 'latentwatch_paused{detector="pumps", group="pager"}', values: 1x20}
      - {series: 'latentwatch_records_lost_total{detector="pumps"}', values: 0x10 5x9}
      - {series: 'latentwatch_records_rejected_total{detector="pumps"}', values: 0+100x20}
      - {series: 'latentwatch_records_scored_total{detector="pumps"}', values: 0+1000x20}
      - {series: 'latentwatch_records_answered_total{detector="pumps"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="LatentwatchDown"}', value: 1}
          - {labels: '{alertname="LatentwatchRedisUnreachable"}', value: 1}
          - {labels: '{alertname="LatentwatchFallingBehind"}', value: 1}
          - {labels: '{alertname="LatentwatchPaused"}', value: 1}
          - {labels: '{alertname="LatentwatchRecordsLost"}', value: 1}
          - {labels: '{alertname="LatentwatchRejectingRecords"}', value: 1}
    alert_rule_test:
      - eval_time: 15m
        alertname: LatentwatchPaused
        exp_alerts:
          - exp_labels: {severity: critical, detector: pumps, group: pager}
            exp_annotations: {summary: Scoring of pumps waits for consumer group pager.}
