"""The engine that runs each cell as a Kubernetes Job.

Start reading at `engine.KubernetesEngine.launch`. `manifest` turns a cell and the user's `template`
into a Job, `pod` follows that Job through the API, and `launch` controls the cell in it.

Beside `main` and `peer`, a pod has these containers, from the harness's image:

- `helper` outlives `main`, so that the cell's files and logs can still be fetched. For a user's
  command, it also samples /dev/shm and injects the fault, through a shared process namespace.
- `probe` is an init container with a command's settings. It reports whether they took effect.
"""
