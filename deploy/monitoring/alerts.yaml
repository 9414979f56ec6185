# These name no job, so they fit however the servers are scraped.
groups:
  - name: attnd
    rules:
      - alert: AttndNoServer
        expr: absent(attnd_ready == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No attnd server is ready.

      - alert: AttndUnreachable
        expr: up == 0 and on (job, instance) last_over_time(attnd_build_info[1d])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. If it has exited, its log says why."

      - alert: AttndWrongResult
        expr: increase(attnd_verification_failures_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gave a result that failed verification. Check its device."

      - alert: AttndInternalErrors
        expr: sum by (job, instance) (increase(attnd_requests_total{status=~"INTERNAL|UNKNOWN"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} failed requests by its own fault. See its log."

      - alert: AttndRefusingRequests
        expr: |
          sum by (job) (rate(attnd_requests_total{status="RESOURCE_EXHAUSTED"}[5m]))
            / sum by (job) (rate(attnd_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests find a server full. Add replicas."

      - alert: AttndLongQueue
        expr: histogram_quantile(0.99, rate(attnd_queue_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of requests wait more than 1 s on {{ $labels.instance }}. Add replicas."

      - alert: AttndCachePoolFilling
        expr: attnd_cache_unsaved_bytes / attnd_cache_unsaved_limit_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Caches nearly fill every tier on {{ $labels.device }} of {{ $labels.instance }}."

      - alert: AttndCacheHostMemoryFilling
        expr: attnd_cache_host_used_bytes / attnd_cache_host_limit_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Caches nearly fill --cache-host-memory on {{ $labels.instance }}."

      - alert: AttndWaitingForPages
        expr: |
          sum by (job, instance) (rate(attnd_page_wait_seconds_total[5m]))
            / sum by (job, instance) (rate(attnd_page_lookups_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Calls on {{ $labels.instance }} wait over 0.1 s for pages. Its pool is too small."

      - alert: AttndDamagedContexts
        expr: attnd_damaged_contexts > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has found damaged contexts. Check the disk of its --data."

      - alert: AttndBucketFailing
        expr: |
          sum by (job, instance) (rate(attnd_s3_requests_total{result="failed"}[5m]))
            / sum by (job, instance) (rate(attnd_s3_requests_total[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 10% of the requests from {{ $labels.instance }} to its bucket fail."
