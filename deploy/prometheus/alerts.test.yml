# promtool test rules alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: a healthy service raises nothing under any job name, nor does a short break
    interval: 30s
    input_series:
      - {series: 'up{job="kubernetes-pods"}', values: 1x40}
      - series: 'latentwatch_problem{job="kubernetes-pods", detector="pumps", kind="redis_unreachable"}'
        values: 0x10 1 0x29
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[20m])', eval_time: 20m, exp_samples: []}

  - name: one detector goes, and then the whole service
    interval: 1m
    input_series:
      - {series: 'latentwatch_problem{detector="fans", kind="redis_unreachable"}', values: 0x5 stale}
      - {series: 'latentwatch_problem{detector="pumps", kind="redis_unreachable"}', values: 0x10 stale}
    promql_expr_test:
      - expr: count by (alertname, detector) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: [{labels: '{alertname="LatentwatchDetectorDown", detector="fans"}', value: 1}]
      - expr: count by (alertname, detector) (ALERTS{alertstate="firing"})
        eval_time: 14m
        exp_samples: [{labels: '{alertname="LatentwatchDown"}', value: 1}]

  - name: a problem that one replica sees alerts once, with its severity
    interval: 1m
    input_series:
      - {series: 'latentwatch_problem{instance="a", detector="pumps", kind="disk_full"}', values: 1x5}
      - {series: 'latentwatch_problem{instance="b", detector="pumps", kind="disk_full"}', values: 0x5}
      - {series: 'latentwatch_problem{instance="a", detector="pumps", kind="feed_rate"}', values: 1x5}
      - {series: 'latentwatch_problem{instance="b", detector="pumps", kind="feed_rate"}', values: 1x5}
    alert_rule_test:
      - eval_time: 4m
        alertname: LatentwatchProblem
        exp_alerts:
          - exp_labels: {severity: critical, detector: pumps, kind: disk_full}
            exp_annotations:
              summary: pumps has the problem disk_full.
              description: Run `latentwatch status` for the details and the remedy.
          - exp_labels: {severity: warning, detector: pumps, kind: feed_rate}
            exp_annotations:
              summary: pumps has the problem feed_rate.
              description: Run `latentwatch status` for the details and the remedy.
