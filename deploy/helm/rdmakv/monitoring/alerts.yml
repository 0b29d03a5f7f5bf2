# Prometheus rules for rdmakv; docs/reference/monitoring.md says how to load them.
# "critical" means that clients fail or data is at risk now, and "warning" that it can wait for the
# morning.
groups:
  - name: rdmakv
    rules:
      # Whatever its job is called, a target that has been a server within a day is one.
      - alert: RdmakvDown
        expr: up == 0 and on (job, instance) last_over_time(rdmakv_build_info[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: Read the end of its log. In a cluster, kvctl cluster status shows whether a replica has taken over.

      - alert: RdmakvNotReady
        expr: rdmakv_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not ready"
          description: kvctl ping, or its /readyz, gives the cause.

      - alert: RdmakvRestarting
        expr: resets(rdmakv_uptime_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting"
          description: Read its log, and look for the kernel's out-of-memory killer.

      - alert: RdmakvDiskFailed
        expr: rdmakv_disk_failed == 1
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.instance }} has failed"
          description: It takes no writes. kvctl stats disk_error gives the cause; mend that, and restart it.

      - alert: RdmakvDiskFull
        expr: rdmakv_disk_full == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.instance }} is full"
          description: Puts are refused. Delete keys, or give it more room.

      # A budget that evicts stays nearly full by design.
      - alert: RdmakvDiskBudgetNearlyUsed
        expr: rdmakv_disk_used_bytes / (rdmakv_disk_budget_bytes > 0) > 0.9 unless rdmakv_disk_budget_evicts == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has used over 90% of its disk budget"
          description: Puts will be refused. Delete keys, or raise it with kvctl config set disk-budget.

      - alert: RdmakvDamagedData
        expr: increase(rdmakv_disk_damaged_reads_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has read damaged data"
          description: Its log names the keys. Check the drive; kvserver --check finds the rest.

      - alert: RdmakvBackupFailed
        expr: rdmakv_backup_failed == 1
        labels: {severity: warning}
        annotations:
          summary: "The latest backup of {{ $labels.instance }} has failed"
          description: kvctl stats backup_error gives the cause.

      - alert: RdmakvSlowSyncs
        expr: histogram_quantile(0.99, rate(rdmakv_sync_duration_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Syncs on {{ $labels.instance }} take over 250 ms"
          description: Every durable write waits for one. Look at the drive, and at what shares it.

      - alert: RdmakvSlowRequests
        expr: rate(rdmakv_slow_requests_total[5m]) / sum without (protocol, command) (rate(rdmakv_requests_total[5m])) > 0.05 and rate(rdmakv_slow_requests_total[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests to {{ $labels.instance }} are slow"
          description: kvctl slowlog lists them.

      - alert: RdmakvRequestErrors
        expr: sum without (protocol, command) (rate(rdmakv_request_errors_total[5m])) > 1 and sum without (protocol, command) (rate(rdmakv_request_errors_total[5m])) / sum without (protocol, command) (rate(rdmakv_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the requests to {{ $labels.instance }} fail"
          description: kvctl commands shows which kind, and the clients' errors say why.

      - alert: RdmakvConnectionsNearLimit
        expr: rdmakv_connections / rdmakv_connections_limit > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near its limit of connections"
          description: Look for a client that leaks them, or use kvctl config set max-connections while it can still connect.

      - alert: RdmakvConnectionsRefused
        expr: rate(rdmakv_connections_refused_total[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses connections"
          description: Its log says whether max-connections or ulimit -n is the limit.

      - alert: RdmakvTooFewCopies
        expr: rdmakv_cluster_copies < rdmakv_cluster_copies_required and rdmakv_cluster_primary == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The shard of {{ $labels.instance }} refuses writes, for want of copies"
          description: Start the missing replica, or add one with kvctl cluster add.

      - alert: RdmakvEtcdUnreachable
        expr: rdmakv_cluster_etcd_reachable == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach etcd"
          description: No failover can happen without it. kvctl stats cluster_trouble gives the cause.

      - alert: RdmakvFailovers
        expr: delta(rdmakv_cluster_term[1h]) >= 4 and rdmakv_cluster_primary == 1
        labels: {severity: warning}
        annotations:
          summary: "The shard of {{ $labels.instance }} keeps changing its primary"
          description: Look for an overloaded host or a poor link, in its members' logs.

      - alert: RdmakvRdmaErrors
        expr: rate(rdmakv_rdma_completion_errors_total[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "RDMA work requests keep failing on {{ $labels.instance }}"
          description: Run kvctl doctor against it from a client's host.

      - alert: RdmakvAuthenticationFailures
        expr: rate(rdmakv_auth_failures_total[5m]) > 0.1 or rate(rdmakv_tls_failures_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing secrets or certificates"
          description: Its log names the clients. One may have missed a rotation.

      - alert: RdmakvReloadFailed
        expr: increase(rdmakv_auth_failed_reloads_total[1h]) > 0 or increase(rdmakv_tls_failed_reloads_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not read its new secrets or TLS files"
          description: It keeps the old ones, but would not start again. Its log names the file.

      - alert: RdmakvCertificateExpiring
        expr: rdmakv_tls_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The TLS certificate of {{ $labels.instance }} expires within 14 days"
          description: Replace its files, and send it SIGHUP.
