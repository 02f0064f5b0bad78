rule_files: [alerts.yml]
tests:
  - name: A healthy server, with one restart, a few errors and a slow start, raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="rollserve"}', values: 1x30}
      - {series: 'rollserve_workers_ready{model="m"}', values: 0x5 1x24}
      - {series: 'rollserve_requests_total{route="/invocations", status="200"}', values: 0+100x30}
      - {series: 'rollserve_requests_total{route="/invocations", status="500"}', values: 0+1x30}
      - {series: 'rollserve_requests_total{route="/ping", status="503"}', values: 0+10x30}
      - {series: 'rollserve_restarts_total{model="m"}', values: 0x20 1x9}
      - {series: 'rollserve_queue_wait_seconds_bucket{model="m", le="5.0"}', values: 0+100x30}
      - {series: 'rollserve_queue_wait_seconds_bucket{model="m", le="+Inf"}', values: 0+100x30}
      - {series: 'rollserve_preemptions_total{model="m"}', values: 0x20 3x9}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}

  - name: Each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="rollserve", instance="a"}', values: 0x30}
      - {series: 'rollserve_workers_ready{model="m"}', values: 0x30}
      - {series: 'rollserve_requests_total{route="/invocations", status="200"}', values: 0+30x30}
      - {series: 'rollserve_requests_total{route="/invocations", status="424"}', values: 0+10x30}
      - {series: 'rollserve_restarts_total{model="m"}', values: 0+1x30}
      - {series: 'rollserve_queue_wait_seconds_bucket{model="m", le="5.0"}', values: 0+10x30}
      - {series: 'rollserve_queue_wait_seconds_bucket{model="m", le="10.0"}', values: 0+100x30}
      - {series: 'rollserve_queue_wait_seconds_bucket{model="m", le="+Inf"}', values: 0+100x30}
      - {series: 'rollserve_preemptions_total{model="m"}', values: 0+5x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="RollserveDown"}', value: 1}
          - {labels: '{alertname="RollserveNoWorker"}', value: 1}
          - {labels: '{alertname="RollserveErrors"}', value: 1}
          - {labels: '{alertname="RollserveWorkersCrash"}', value: 1}
          - {labels: '{alertname="RollserveRequestsWait"}', value: 1}
          - {labels: '{alertname="RollserveKvCacheFull"}', value: 1}
    alert_rule_test:
      - alertname: RollserveErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {route: /invocations, severity: critical}
            exp_annotations: {summary: 25% of the requests to /invocations fail. The log gives the causes.}
