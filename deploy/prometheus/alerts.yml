# The rules work under any job name, however Prometheus finds the replicas.
groups:
  - name: latentwatch
    rules:
      - alert: LatentwatchDown
        expr: absent({__name__=~"latentwatch_.+"}) or max(up{job="latentwatch"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica answers, so nothing is being watched.

      # It fires for a day, also after a detector is removed on purpose.
      - alert: LatentwatchDetectorDown
        expr: |
          group by (detector) (last_over_time(latentwatch_problem{kind="redis_unreachable"}[1d]))
            unless on (detector) latentwatch_problem
            and on () latentwatch_problem
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica serves {{ $labels.detector }} any longer.

      # Critical: records are not scored or are lost, or alarms do not reach anyone.
      - alert: LatentwatchProblem
        expr: max by (detector, kind) (latentwatch_problem{kind=~"redis_.*|disk_full|worker_failing|scoring_paused|stray_records|records_lost|dead_letters_trimmed|assets_unwatched|state_lost|settings_restored|webhook_failing|webhook_dropped"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations: &problem
          summary: "{{ $labels.detector }} has the problem {{ $labels.kind }}."
          description: Run `latentwatch status` for the details and the remedy.

      # Every other kind.
      - alert: LatentwatchProblem
        expr: max by (detector, kind) (latentwatch_problem{kind!~"redis_.*|disk_full|worker_failing|scoring_paused|stray_records|records_lost|dead_letters_trimmed|assets_unwatched|state_lost|settings_restored|webhook_failing|webhook_dropped"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations: *problem
