# Prometheus alert rules. Scrape each deployment's /metrics once, in a job whose name contains "raydec".
groups:
  - name: raydec
    rules:
      - alert: RaydecDown
        # While a cluster is replaced, either head may answer. A head whose pod is gone has no series at all.
        expr: max by (job) (up{job=~".*raydec.*"}) == 0 or absent(up{job=~".*raydec.*"})
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No router answers scrapes."}
      - alert: RaydecNoReplica
        expr: max by (job) (raydec:replicas{state="ready"}) == 0 and sum by (job) (raydec:num_requests_waiting) > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Requests are waiting and no replica is ready. /status shows how far each has started."}
      - alert: RaydecStreamsFailing
        expr: sum by (job) (increase(raydec:request_failure_total{reason=~"replica_lost|no_replica"}[10m])) > 0
        labels: {severity: critical}
        annotations: {summary: "A request failed because its replicas kept dying, or none took it. See the request log."}
      - alert: RaydecRefusing
        expr: sum by (job) (rate(raydec:request_failure_total{reason="queue_full"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The queue keeps filling. Raise max_replicas."}
      - alert: RaydecSlowFirstToken
        expr: histogram_quantile(0.9, sum by (job, le) (rate(raydec:time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One request in ten waits over 10 s for its first token."}
      - alert: RaydecFailovers
        expr: sum by (job) (rate(raydec:failovers_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Requests keep failing over to other replicas. Look for replica_lost in the log."}
      - alert: RaydecDrafterDown
        expr: raydec:drafter_up == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Replica {{ $labels.replica }} is serving without its drafter."}
      - alert: RaydecDrafterSuspect
        expr: raydec:drafter_suspect == 1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Drafter {{ $labels.drafter }} doesn't match the target model or the traffic. The log says why."}
      - alert: RaydecPreempting
        expr: sum by (job) (rate(raydec:num_preemptions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The KV cache keeps running out. Raise kv_cache_tokens or lower max_running."}
