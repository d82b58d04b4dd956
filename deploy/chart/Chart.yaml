apiVersion: v2
name: veer
description: Kubernetes Services in eBPF, in place of kube-proxy
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: '>=1.30.0-0'
keywords: [kube-proxy, ebpf, networking]
