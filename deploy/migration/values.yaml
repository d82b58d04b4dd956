# veer takes kube-proxy's settings, and runs only on the nodes that you label.
kubeProxy:
  configMap: kube-proxy
labelledNodesOnly: true
