# Prometheus alert rules for rollserve. They assume that its scrape job is named rollserve.
# Fit the thresholds to your traffic, and then run: promtool test rules alerts_test.yml
groups:
  - name: rollserve
    rules:
      - alert: RollserveDown
        expr: up{job="rollserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. If it has an API key, the scrape job needs that too."

      - alert: RollserveNoWorker
        expr: rollserve_workers_ready == 0
        for: 10m  # This must be longer than the model takes to load.
        labels: {severity: critical}
        annotations:
          summary: "No worker can serve {{ $labels.model }}. /ping gives the cause."

      # As in DJL, a handler's exception and bad input to it both get 424.
      - alert: RollserveErrors
        expr: |
          sum by (instance, route) (rate(rollserve_requests_total{status=~"5..|424", route!~"/ping|/health"}[5m]))
            / sum by (instance, route) (rate(rollserve_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.route }} fail. The log gives the causes."

      - alert: RollserveWorkersCrash
        expr: increase(rollserve_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.model }} keep crashing. The log says how each one ended."

      - alert: RollserveRequestsWait
        expr: histogram_quantile(0.95, rate(rollserve_queue_wait_seconds_bucket[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait more than 5 seconds for {{ $labels.model }}. Add workers or replicas."

      - alert: RollserveKvCacheFull
        expr: rate(rollserve_preemptions_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps computing sequences again. Raise option.kv_cache_mb, or add replicas."
