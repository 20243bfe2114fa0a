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
    verbs: [create, delete, get]  # `get`, for when the reply to `create` is lost
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # To fetch a cell's files. A WebSocket is a `get`, and newer API servers also ask for `create`.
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
