# All that `--engine kubernetes` needs, in one namespace. docs/how-to/kubernetes.md shows its use.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: shmharness
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shmharness
rules:
  - apiGroups: [batch]
    resources: [jobs]
    # If the reply to `create` is lost, only `get` gives the uid that the Job's Secret has to name.
    verbs: [create, delete, get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # To fetch a cell's files and logs. A WebSocket is a `get`. From 1.35 on, it also needs `create`.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # To say why a pod does not start.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # Only for a cell with variables, or with an adapter's file.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shmharness
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: shmharness
subjects:
  - kind: ServiceAccount
    name: shmharness
