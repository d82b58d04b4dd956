{{- with .Values.metrics.podMonitor }}
{{- if .enabled }}
{{- if and (regexMatch "^(127\\.|::1$)" $.Values.metrics.address) (not (include "veer.usesProxyConfig" $)) }}
{{- fail "Prometheus cannot reach metrics on a loopback address; set metrics.address to 0.0.0.0" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: veer
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- merge (fromYaml (include "veer.selector" (list $ "veer"))) .labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "veer.selector" (list $ "veer") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .interval }}
      # Keeps a Service's namespace from being replaced by veer's own.
      honorLabels: true
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
{{- end }}
{{- end }}
