# Keeps kube-proxy off the nodes labelled kube-veer/proxy=veer. It replaces any required node affinity.
spec:
  template:
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: kube-veer/proxy
                    operator: NotIn
                    values: [veer]
