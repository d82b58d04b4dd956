# For a cluster made from none.yaml with the name "veer".
mountBpffs: true
flags:
  api-servers: [https://veer-control-plane:6443]
  cluster-cidr: 10.244.0.0/16
  # The limit is machine-wide, and a node that is only a namespace cannot set it.
  conntrack-max-per-core: 0
