{{/* Not empty when the API server's address has to come from the ConfigMap "veer". */}}
{{- define "veer.needsOwnConfigMap" -}}
{{- $flags := .Values.flags }}
{{- if not (or .Values.kubeProxy.configMap (index $flags "api-servers") $flags.master) }}true{{ end }}
{{- end }}

{{- define "veer.usesProxyConfig" -}}
{{- if and .Values.kubeProxy.configMap .Values.kubeProxy.useConfig }}true{{ end }}
{{- end }}

{{/* Helm reads numbers as floats, and would print a million as 1e+06. */}}
{{- define "veer.flagValue" -}}
{{- if kindIs "slice" . }}{{ join "," . }}
{{- else if kindIs "float64" . }}{{ toJson . }}
{{- else }}{{ . }}
{{- end }}
{{- end }}

{{/* The flags of "veer run" as a list: those that follow from other values, overridden by .Values.flags. */}}
{{- define "veer.flags" -}}
{{- $flags := dict "hostname-override" "$(NODE_NAME)" }}
{{- if include "veer.needsOwnConfigMap" . }}
  {{- $_ := set $flags "api-servers" "$(API_SERVERS)" }}
  {{- $_ := set $flags "cluster-cidr" "$(CLUSTER_CIDR)" }}
{{- end }}
{{- if .Values.socketHooks.enabled }}
  {{- $_ := set $flags "cgroup-root" "/run/cgroup" }}
{{- end }}
{{- if include "veer.usesProxyConfig" . }}
  {{- $_ := set $flags "config" "/var/lib/kube-proxy/config.conf" }}
{{- else }}
  {{- if .Values.kubeProxy.configMap }}
    {{- $_ := set $flags "kubeconfig" "/var/lib/kube-proxy/kubeconfig.conf" }}
  {{- end }}
  {{- $address := .Values.metrics.address }}
  {{- $host := ternary (printf "[%s]" $address) $address (contains ":" $address) }}
  {{- $_ := set $flags "metrics-bind-address" (printf "%s:%d" $host (int .Values.metrics.port)) }}
  {{- $_ := set $flags "healthz-bind-address" (printf "0.0.0.0:%d" (int .Values.healthPort)) }}
  {{- /* What the kubelet gives a node-critical pod. Going lower takes CAP_SYS_RESOURCE. */}}
  {{- $_ := set $flags "oom-score-adj" "-997" }}
  {{- if not .Values.tuneConntrack }}
    {{- $_ := set $flags "conntrack-max-per-core" "0" }}
    {{- $_ := set $flags "conntrack-tcp-timeout-established" "0s" }}
    {{- $_ := set $flags "conntrack-tcp-timeout-close-wait" "0s" }}
  {{- end }}
{{- end }}
{{- range $name, $value := .Values.flags }}
  {{- $_ := set $flags $name (include "veer.flagValue" $value) }}
{{- end }}
{{- range $name, $value := $flags }}
- {{ printf "--%s=%s" $name $value | quote }}
{{- end }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{/* The variables that those flags name. */}}
{{- define "veer.env" -}}
env:
  - name: NODE_NAME
    valueFrom:
      fieldRef:
        fieldPath: spec.nodeName
  {{- if include "veer.needsOwnConfigMap" . }}
  - name: API_SERVERS
    valueFrom:
      configMapKeyRef: { name: veer, key: api-servers }
  - name: CLUSTER_CIDR
    valueFrom:
      configMapKeyRef: { name: veer, key: cluster-cidr }
  {{- end }}
{{- end }}
