# For promtool. In each case server "bad" is past the alert's threshold and "good" is short of it.
rule_files: [../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: no server, once one drains and the other has gone
    interval: 1m
    input_series:
      - {series: 'attnd_ready{instance="draining"}', values: 1 0x20}
      - {series: 'attnd_ready{instance="gone"}', values: 1x9 stale}
    alert_rule_test:
      - {alertname: AttndNoServer, eval_time: 11m}
      - alertname: AttndNoServer
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No attnd server is ready.}

  - name: unreachable, unless it is another program
    interval: 1m
    input_series:
      - {series: 'up{job="pods",instance="bad"}', values: 1 0x20}
      - {series: 'up{job="pods",instance="good"}', values: 1x20}
      - {series: 'up{job="pods",instance="other"}', values: 1 0x20}
      - {series: 'attnd_build_info{job="pods",instance="bad",version="1"}', values: 1 stale}
      - {series: 'attnd_build_info{job="pods",instance="good",version="1"}', values: 1x20}
    alert_rule_test:
      - {alertname: AttndUnreachable, eval_time: 5m}
      - alertname: AttndUnreachable
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: pods, instance: bad}
            exp_annotations: {summary: "bad does not answer. If it has exited, its log says why."}

  - name: one wrong result, for a while
    interval: 1m
    input_series:
      - {series: 'attnd_verification_failures_total{instance="bad"}', values: 0x4 1x30}
      - {series: 'attnd_verification_failures_total{instance="good"}', values: 0x30}
    alert_rule_test:
      - alertname: AttndWrongResult
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations: {summary: bad gave a result that failed verification. Check its device.}
      - {alertname: AttndWrongResult, eval_time: 25m}

  - name: the server's errors, and not the caller's
    interval: 1m
    input_series:
      - {series: 'attnd_requests_total{instance="bad",status="INTERNAL"}', values: 0x4 1x10}
      - {series: 'attnd_requests_total{instance="good",status="INVALID_ARGUMENT"}', values: 0+9x10}
    alert_rule_test:
      - alertname: AttndInternalErrors
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: bad failed requests by its own fault. See its log.}

  - name: refusals
    interval: 1m
    input_series:
      - {series: 'attnd_requests_total{job="bad",status="OK"}', values: 0+94x20}
      - {series: 'attnd_requests_total{job="bad",status="RESOURCE_EXHAUSTED"}', values: 0+6x20}
      - {series: 'attnd_requests_total{job="good",status="OK"}', values: 0+96x20}
      - {series: 'attnd_requests_total{job="good",status="RESOURCE_EXHAUSTED"}', values: 0+4x20}
      - {series: 'attnd_requests_total{job="idle",status="RESOURCE_EXHAUSTED"}', values: 7x20}
    alert_rule_test:
      - {alertname: AttndRefusingRequests, eval_time: 9m}
      - alertname: AttndRefusingRequests
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations: {summary: 6% of requests find a server full. Add replicas.}

  - name: a long queue
    interval: 1m
    input_series:
      - {series: 'attnd_queue_seconds_bucket{instance="bad",le="1"}', values: 0+980x20}
      - {series: 'attnd_queue_seconds_bucket{instance="bad",le="2.5"}', values: 0+1000x20}
      - {series: 'attnd_queue_seconds_bucket{instance="bad",le="+Inf"}', values: 0+1000x20}
      - {series: 'attnd_queue_seconds_bucket{instance="good",le="1"}', values: 0+995x20}
      - {series: 'attnd_queue_seconds_bucket{instance="good",le="2.5"}', values: 0+1000x20}
      - {series: 'attnd_queue_seconds_bucket{instance="good",le="+Inf"}', values: 0+1000x20}
    alert_rule_test:
      - {alertname: AttndLongQueue, eval_time: 9m}
      - alertname: AttndLongQueue
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: Over 1% of requests wait more than 1 s on bad. Add replicas.}

  - name: memory for caches
    interval: 1m
    input_series:
      - {series: 'attnd_cache_unsaved_bytes{instance="bad",device="cuda:0"}', values: 89x20}
      - {series: 'attnd_cache_unsaved_bytes{instance="bad",device="cuda:1"}', values: 91x20}
      - {series: 'attnd_cache_unsaved_limit_bytes{instance="bad",device="cuda:0"}', values: 100x20}
      - {series: 'attnd_cache_unsaved_limit_bytes{instance="bad",device="cuda:1"}', values: 100x20}
      - {series: 'attnd_cache_host_used_bytes{instance="bad"}', values: 91x20}
      - {series: 'attnd_cache_host_used_bytes{instance="good"}', values: 89x20}
      - {series: 'attnd_cache_host_limit_bytes{instance="bad"}', values: 100x20}
      - {series: 'attnd_cache_host_limit_bytes{instance="good"}', values: 100x20}
    alert_rule_test:
      - {alertname: AttndCachePoolFilling, eval_time: 9m}
      - alertname: AttndCachePoolFilling
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, device: "cuda:1"}
            exp_annotations: {summary: "Caches nearly fill every tier on cuda:1 of bad."}
      - alertname: AttndCacheHostMemoryFilling
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: Caches nearly fill --cache-host-memory on bad.}

  - name: waiting for pages, on average over hits and misses
    interval: 1m
    input_series:
      - {series: 'attnd_page_wait_seconds_total{job="pods",instance="bad"}', values: 0+11x20}
      - {series: 'attnd_page_wait_seconds_total{job="pods",instance="good"}', values: 0+9x20}
      - {series: 'attnd_page_lookups_total{job="pods",instance="bad",result="miss"}', values: 0+100x20}
      - {series: 'attnd_page_lookups_total{job="pods",instance="good",result="miss"}', values: 0+1x20}
      - {series: 'attnd_page_lookups_total{job="pods",instance="good",result="hit"}', values: 0+99x20}
    alert_rule_test:
      - {alertname: AttndWaitingForPages, eval_time: 9m}
      - alertname: AttndWaitingForPages
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: pods, instance: bad}
            exp_annotations: {summary: Calls on bad wait over 0.1 s for pages. Its pool is too small.}

  - name: a damaged context, until it is deleted
    interval: 1m
    input_series:
      - {series: 'attnd_damaged_contexts{instance="bad"}', values: 0 1 0}
      - {series: 'attnd_damaged_contexts{instance="good"}', values: 0x2}
    alert_rule_test:
      - alertname: AttndDamagedContexts
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations: {summary: bad has found damaged contexts. Check the disk of its --data.}
      - {alertname: AttndDamagedContexts, eval_time: 2m}

  - name: a failing bucket, but not a server without one
    interval: 1m
    input_series:
      - {series: 'attnd_s3_requests_total{job="pods",instance="bad",result="failed"}', values: 0+11x10}
      - {series: 'attnd_s3_requests_total{job="pods",instance="bad",result="answered"}', values: 0+89x10}
      - {series: 'attnd_s3_requests_total{job="pods",instance="good",result="failed"}', values: 0+9x10}
      - {series: 'attnd_s3_requests_total{job="pods",instance="good",result="answered"}', values: 0+91x10}
      - {series: 'attnd_s3_requests_total{job="pods",instance="folder",result="failed"}', values: 0x10}
    alert_rule_test:
      - {alertname: AttndBucketFailing, eval_time: 4m}
      - alertname: AttndBucketFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: pods, instance: bad}
            exp_annotations: {summary: Over 10% of the requests from bad to its bucket fail.}
