"""`shmharness doctor`: diagnoses shared memory on this machine, in a container or in a pod.

Start reading at `local.diagnose_local`. A diagnosis has three steps:

1. `probe` gathers `facts`, using `procfs`, `cgroups`, `usage` and `syscall_probes`.
   `usage` gets the memory of each process and kind from `accounting`.
2. `rules` turns the facts into findings, and `prediction` says which transport a pipe would get.
   Both are pure functions.
3. `summary` formats the facts, and `local.Diagnosis` prints the result.

For `--container`, `from_host` gathers the facts from outside, with `docker_inspect`, `exits`
and `exit_cause`. `pairs` compares two containers. For `--pod`, `from_pod` asks the Kubernetes API.
Both get their findings from `outside`.

`standalone` packs the modules of the three steps into the script that `--script` prints. They must
use only the standard library of Python 3.8.
"""
