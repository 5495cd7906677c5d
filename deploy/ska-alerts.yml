# Prometheus rules for the jobs ska-server and ska-agent. See docs/reference/monitoring.md.
groups:
  - name: ska-server
    rules:
      - alert: SkaNodeDown
        expr: up{job="ska-server"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. See its log."

      - alert: SkaNodeFailing
        expr: ska_health{status="failing"} == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot serve. Its /health gives the cause."

      - alert: SkaNodeDegraded
        expr: ska_health{status="degraded"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is degraded. Its /health gives the cause."

      - alert: SkaNoNodeServes
        expr: count(up{job="ska-server"}) unless count(ska_health{status="failing"} == 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No node serves. Links still give keys, but no revocation arrives.

      - alert: SkaHalted
        expr: max(ska_halted) == 1
        labels: {severity: critical}
        annotations:
          summary: The store went back in time. Repeat any lost revocations, then run `ska confirm`.

      # The second half sees an event between a node's start and its first scrape.
      - alert: SkaPossibleTheft
        expr: |
          sum by (outcome) (
            increase(ska_requests_total{outcome=~"cloned|stale|superseded|spent"}[15m]) > 0
            or (ska_requests_total{outcome=~"cloned|stale|superseded|spent"} > 0
              and on (instance) (time() - ska_started_timestamp_seconds < 900))
          )
        labels: {severity: critical}
        annotations:
          summary: "A home or invite may be stolen ({{ $labels.outcome }}). See `ska audit`."

      - alert: SkaRequestsFailing
        expr: |
          sum by (instance, outcome) (
            increase(ska_requests_total{outcome=~"store|vault|damaged|liboqs|failed"}[15m]) > 0
            or (ska_requests_total{outcome=~"store|vault|damaged|liboqs|failed"} > 0
              and on (instance) (time() - ska_started_timestamp_seconds < 900))
          )
        labels: {severity: warning}
        annotations:
          summary: "Requests failed on {{ $labels.instance }} ({{ $labels.outcome }}). See its log."

      - alert: SkaDevicesNeedConfirming
        expr: max by (status) (ska_devices{status=~"waiting|suspended"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Devices are {{ $labels.status }}. See `ska devices`, then run `ska confirm`."

      - alert: SkaConnectionsDropped
        expr: increase(ska_connections_dropped_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is at max_connections. Raise it, or add a node."

  - name: ska-agent
    rules:
      - alert: SkaAgentDown
        expr: up{job="ska-agent"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. See its log."

      - alert: SkaAgentNotSyncing
        expr: time() - ska_agent_synced_timestamp_seconds > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not sync. `ska status` there gives the cause."

      - alert: SkaLinksRunningOut
        expr: |
          ska_agent_links_run_out_timestamp_seconds - time() < 12 * 3600
          and time() - ska_agent_synced_timestamp_seconds > 600
        labels: {severity: critical}
        annotations:
          summary: "Keys on {{ $labels.instance }} stop within 12 hours unless it reaches the server."

      - alert: SkaOutputStale
        expr: '{__name__=~"ska_agent_(wireguard|strongswan|file)_fresh"} == 0'
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no fresh key with {{ $labels.peer }}. See `ska status`."

      - alert: SkaOutputProblem
        expr: '{__name__=~"ska_agent_(wireguard|strongswan|file)_problem"} == 1'
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a problem with {{ $labels.peer }}. See `ska status`."
