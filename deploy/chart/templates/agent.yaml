{{- $selector := include "veer.selector" (list . "veer") -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: veer
  namespace: {{ .Release.Namespace }}
  labels:
    {{- $selector | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- merge (fromYaml $selector) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "kubectl.kubernetes.io/default-container" "veer") .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: veer
      {{- include "veer.pod" . | nindent 6 }}
      {{- if .Values.labelledNodesOnly }}
      {{- include "veer.affinity" (list "In" (list "veer")) | nindent 6 }}
      {{- else }}
      {{- include "veer.affinity" (list "NotIn" (list "kube-proxy" "remove-veer")) | nindent 6 }}
      {{- end }}
      {{- if .Values.mountBpffs }}
      initContainers:
        - name: mount-bpffs
          {{- include "veer.image" . | nindent 10 }}
          command: [veer, mount-bpffs]
          {{- include "veer.privileged" . | nindent 10 }}
          volumeMounts:
            - name: bpffs
              mountPath: /sys/fs/bpf
              mountPropagation: Bidirectional
      {{- end }}
      containers:
        - name: veer
          {{- include "veer.image" . | nindent 10 }}
          command: [veer, run]
          args:
            {{- include "veer.flags" . | trim | nindent 12 }}
          {{- include "veer.env" . | nindent 10 }}
          ports:
            - name: health
              containerPort: {{ int .Values.healthPort }}
            - name: metrics
              containerPort: {{ int .Values.metrics.port }}
          # /healthz also fails while the Node is being deleted, which a restart would not mend.
          livenessProbe:
            httpGet: { path: /livez, port: health }
            initialDelaySeconds: 60
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /healthz, port: health }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          {{- $forLoading := ternary (list "SYS_ADMIN") (list) .Values.grantSysAdmin }}
          {{- include "veer.securityContext" (concat $forLoading .Values.extraCapabilities) | nindent 10 }}
          volumeMounts:
            {{- include "veer.bpffsMount" . | nindent 12 }}
            {{- if .Values.socketHooks.enabled }}
            - name: cgroup
              mountPath: /run/cgroup
              readOnly: true
            {{- end }}
            {{- if .Values.tuneConntrack }}
            - name: netfilter-sysctls
              mountPath: /host/proc/sys/net/netfilter
            {{- end }}
            {{- if .Values.kubeProxy.configMap }}
            - name: kube-proxy
              mountPath: /var/lib/kube-proxy
            {{- end }}
      volumes:
        {{- include "veer.bpffsVolume" . | nindent 8 }}
        {{- if .Values.socketHooks.enabled }}
        - name: cgroup
          hostPath:
            path: {{ .Values.socketHooks.hostPath | quote }}
            type: Directory
        {{- end }}
        {{- if .Values.tuneConntrack }}
        - name: netfilter-sysctls
          hostPath:
            path: /proc/sys/net/netfilter
            type: Directory
        {{- end }}
        {{- with .Values.kubeProxy.configMap }}
        - name: kube-proxy
          configMap:
            name: {{ quote . }}
        {{- end }}
