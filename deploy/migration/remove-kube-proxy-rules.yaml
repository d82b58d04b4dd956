# Removes kube-proxy's rules from one node. Fill in the node's name and kube-proxy's image: see docs/migration.md.
apiVersion: v1
kind: Pod
metadata:
  generateName: remove-kube-proxy-rules-
  namespace: kube-system
  labels:
    app.kubernetes.io/name: remove-kube-proxy-rules
spec:
  nodeName: $NODE
  hostNetwork: true
  restartPolicy: Never
  automountServiceAccountToken: false
  tolerations:
    - operator: Exists
  initContainers:
    # With its last NAT chain or conntrack rule gone, the kernel stops translating kube-proxy's open connections.
    # This chain is both, and changes no packet.
    - name: keep-nat
      image: $IMAGE
      command:
        - nft
        - >-
          add table inet keep-nat;
          add chain inet keep-nat keep { type nat hook postrouting priority 100; };
          add rule inet keep-nat keep ct state new
      securityContext:
        capabilities:
          add: [NET_ADMIN]
  containers:
    - name: cleanup
      image: $IMAGE
      command: [kube-proxy, --cleanup]
      securityContext:
        capabilities:
          add: [NET_ADMIN, NET_RAW]
