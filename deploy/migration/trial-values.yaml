# veer runs beside kube-proxy, and serves only Services labelled service.kubernetes.io/service-proxy-name=veer.
flags:
  service-proxy-name: veer
kubeProxy:
  configMap: kube-proxy
  useConfig: false
healthPort: 10356
metrics:
  port: 10349
# kube-proxy still tunes conntrack, with its own settings.
tuneConntrack: false
