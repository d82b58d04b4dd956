{{/* The labels that select a DaemonSet's pods. Takes the root and the DaemonSet's name. */}}
{{- define "veer.selector" -}}
app.kubernetes.io/name: {{ index . 1 }}
app.kubernetes.io/instance: {{ (index . 0).Release.Name }}
{{- end }}

{{/* What the agent's pods and the remover's have in common. */}}
{{- define "veer.pod" -}}
hostNetwork: true
# Cluster DNS is a Service, so veer cannot depend on it.
dnsPolicy: Default
enableServiceLinks: false
priorityClassName: {{ .Values.priorityClassName | quote }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
nodeSelector:
  {{- toYaml .Values.nodeSelector | nindent 2 }}
tolerations:
  {{- toYaml .Values.tolerations | nindent 2 }}
{{- end }}

{{/* A node affinity on the migration label. Takes the operator and the list of values. */}}
{{- define "veer.affinity" -}}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - key: kube-veer/proxy
              operator: {{ index . 0 }}
              values: {{ toJson (index . 1) }}
{{- end }}

{{- define "veer.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* Takes the list of capabilities to add to the three that every command needs. */}}
{{- define "veer.securityContext" -}}
securityContext:
  runAsUser: 0
  {{- /* Kubernetes does not let a container with SYS_ADMIN forbid it. The agent sets no_new_privs itself. */}}
  allowPrivilegeEscalation: {{ or (has "SYS_ADMIN" .) (has "CAP_SYS_ADMIN" .) }}
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    add: [{{ concat (list "BPF" "NET_ADMIN" "PERFMON") . | uniq | join ", " }}]
  seccompProfile:
    type: RuntimeDefault
  # The runtimes' default AppArmor profile and SELinux type forbid writing under /sys/fs/bpf.
  appArmorProfile:
    type: Unconfined
  seLinuxOptions:
    type: spc_t
{{- end }}

{{- define "veer.privileged" -}}
securityContext:
  privileged: true
  readOnlyRootFilesystem: true
{{- end }}

{{- define "veer.bpffsMount" -}}
- name: bpffs
  mountPath: /sys/fs/bpf
  mountPropagation: HostToContainer
{{- end }}

{{- define "veer.bpffsVolume" -}}
- name: bpffs
  hostPath:
    path: /sys/fs/bpf
    type: Directory
{{- end }}
