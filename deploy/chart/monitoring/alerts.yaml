# A Prometheus rule file. docs/metrics.md describes each alert.
groups:
  - name: veer
    rules:
      - alert: VeerAgentDown
        expr: up == 0 and on (job, instance) last_over_time(veer_build_info[6h])
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The veer agent on {{ $labels.instance }} does not answer.
          description: Services keep working there, but no change reaches them. See the agent's log.
      - alert: VeerApiStale
        expr: max without (resource) (veer_api_staleness_seconds) > 60
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: veer on {{ $labels.instance }} has had no news from the API server for {{ $value | humanizeDuration }}.
          description: It serves the endpoints that it last saw. Run "veer doctor" there.
      - alert: VeerDeviceUnhooked
        expr: veer_unhooked_devices > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: veer on {{ $labels.instance }} could not hook {{ $value }} devices.
          description: '"veer status" there names them and the cause.'
      - alert: VeerFlowTableFilling
        expr: veer_flows / veer_flows_limit > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The flow table on {{ $labels.instance }} is {{ $value | humanizePercentage }} full.
          description: 'A table of established flows drops new ones. "veer top" there names the heaviest source; or raise --max-flows.'
      - alert: VeerHalfOpenFlowsFilling
        expr: veer_half_open_flows / veer_half_open_flows_limit > 0.8
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Half-open flows on {{ $labels.instance }} take {{ $value | humanizePercentage }} of one source's share.
          description: Look for a dead backend or a SYN flood with "veer flows --state=unanswered".
      - alert: VeerServiceTableFilling
        # Growth stops at seven eighths.
        expr: veer_table_entries / veer_table_size > 0.75
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The {{ $labels.table }} table on {{ $labels.instance }} is {{ $value | humanizePercentage }} full.
          description: Raise --max-frontends or --max-backends.
      - alert: VeerSourcePortsScarce
        expr: rate(veer_events_total{event="ports_scarce"}[5m]) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: veer on {{ $labels.instance }} is running out of source ports for a backend.
          description: Add backends, reuse connections, or use externalTrafficPolicy Local, which needs no SNAT.
      - alert: VeerDroppingForLackOfRoom
        expr: rate(veer_drops_total{reason=~"table_full|source_limit|no_source_port|no_memory"}[5m]) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: veer on {{ $labels.instance }} drops new flows ({{ $labels.reason }}).
          description: '"veer trace --verdict=dropped" there shows whose they are.'
      - alert: VeerCannotForward
        expr: rate(veer_drops_total{reason=~"no_route|no_source_address|rewrite_failed"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: veer on {{ $labels.instance }} cannot forward some packets ({{ $labels.reason }}).
          description: Run "veer doctor" there.
      - alert: VeerServiceUnanswered
        expr: |
          sum by (namespace, name) (rate(veer_service_unanswered_total[5m])) > 0.1
          and
          sum by (namespace, name) (rate(veer_service_unanswered_total[5m]))
            / sum by (namespace, name) (rate(veer_service_connections_total[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Over 5 % of the handshakes with {{ $labels.namespace }}/{{ $labels.name }} get no answer.
          description: A ready backend is dead, or a NetworkPolicy drops them. See "veer flows --state=unanswered".
      - alert: VeerServiceRefused
        expr: |
          sum by (namespace, name) (rate(veer_service_refused_total[5m])) > 0.1
          and
          sum by (namespace, name) (rate(veer_service_refused_total[5m]))
            / sum by (namespace, name) (rate(veer_service_connections_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The backends of {{ $labels.namespace }}/{{ $labels.name }} refuse over 5 % of its connections.
          description: A ready pod does not listen on the target port. "kubectl veer probe" names it.
      - alert: VeerBackendFailing
        # A verdict outlasts the backend's last connection by 5 minutes, so one burst of failures does not fire.
        expr: sum by (namespace, name, backend) (veer_backend_failing) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.backend }} of {{ $labels.namespace }}/{{ $labels.name }} refuses or ignores its connections.'
          description: Unless a NetworkPolicy denies its clients, find the cause with "kubectl veer doctor" and "kubectl veer probe".
      - alert: VeerBackendsSidelined
        # A backend stays sidelined until a flow tries it, so a quiet Service proves nothing.
        expr: veer_sidelined_backends > 0 and on (job, instance) rate(veer_events_total{event="syn_redirected"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Ready backends stay silent for {{ $labels.instance }}.
          description: '"veer services --backends" there names them.'
      - alert: VeerServiceProblem
        expr: count by (namespace, name, reason) (veer_service_problems)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.namespace }}/{{ $labels.name }} is not served as it asks ({{ $labels.reason }}).'
          description: Its Events say why.
