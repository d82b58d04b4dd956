apiVersion: v1
kind: ServiceAccount
metadata:
  name: veer
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: veer
rules:
  - apiGroups: ['']
    resources: [services, nodes]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  - apiGroups: ['']
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: veer
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: veer
subjects:
  - kind: ServiceAccount
    name: veer
    namespace: {{ .Release.Namespace }}
