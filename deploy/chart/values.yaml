image:
  # No image is published. Build one with "npm run image", then import it on each node or push it to your registry.
  repository: localhost/kube-veer
  # Defaults to the chart's appVersion.
  tag: ''
  pullPolicy: IfNotPresent
  pullSecrets: []

# Flags of "veer run" by name, as in docs/flags.md. Quote 'off', which YAML reads as false.
#   flags:
#     api-servers: [https://192.0.2.1:6443]
#     cluster-cidr: 10.244.0.0/16
#     xdp: auto
# With neither api-servers nor a kubeProxy.configMap, api-servers and cluster-cidr come from the ConfigMap "veer".
flags: {}
# Added to the command line last, unchecked.
extraArgs: []

kubeProxy:
  # kube-proxy's ConfigMap in the release's namespace, as kubeadm writes it. It gives the API server's address.
  configMap: ''
  # Take its config.conf too. That overrides healthPort, metrics and kube-proxy's flags.
  useConfig: true

# Where the probes go. With kubeProxy.useConfig, it must be the port in that file.
healthPort: 10256

metrics:
  address: 127.0.0.1
  port: 10249
  podMonitor:
    # Needs the Prometheus Operator, and an address that it can reach, such as 0.0.0.0.
    enabled: false
    interval: 30s
    labels: {}
  rules:
    # The alerts, as a PrometheusRule of the Prometheus Operator.
    enabled: false
    labels: {}
  dashboard:
    # A ConfigMap for Grafana's dashboard sidecar.
    enabled: false
    labels:
      grafana_dashboard: '1'

socketHooks:
  # Translate the node's own TCP at connect. When false, tc does that and no cgroup is mounted.
  enabled: true
  # The root of the host's cgroup v2 tree. On a host that also has v1, it is /sys/fs/cgroup/unified.
  hostPath: /sys/fs/cgroup

# A privileged init container mounts a bpffs on the host's /sys/fs/bpf, if there is none. kind needs it.
mountBpffs: false
# Set conntrack's limit, hash size and timeouts as kube-proxy does, through the host's /proc/sys/net/netfilter.
tuneConntrack: true
# The agent starts with SYS_ADMIN, and gives it up once its programs are loaded. Where conntrack is a kernel module
# they cannot use it otherwise, and drop the flows that the node's firewall needs to go through it.
grantSysAdmin: true
# Added to BPF, NET_ADMIN and PERFMON.
extraCapabilities: []

# For a migration: run only on the nodes labelled kube-veer/proxy=veer.
labelledNodesOnly: false
# How long a node labelled kube-veer/proxy=remove-veer serves its old connections before veer is removed.
drainTimeout: 10m

resources:
  requests:
    cpu: 50m
    memory: 160Mi
  limits:
    # The kernel charges veer's tables to the pod, and the flow table's default size follows this limit.
    memory: 512Mi

priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
maxUnavailable: 1
podLabels: {}
podAnnotations: {}
