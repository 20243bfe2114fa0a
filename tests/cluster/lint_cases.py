"""For each of lint's Kubernetes rules: a pod, lint's finding, and what the cluster does with it.

test_lint.py runs them. tests/harness/diagnose/lint/test_kubelet_cases.py fails if a rule has none.
"""

from typing import NamedTuple

from support.cluster.pods import MOUNT, container, fill, in_memory, limited, pod

IGNORED, SMALL = "shm-setting-ignored", "shm-too-small"
UNAVAILABLE, LIMIT = "shm-unavailable", "shm-memory-limit"
ON_DISK = "3"  # the exit code of the job below
IS_IN_MEMORY = "'/dev/shm tmpfs' in open('/proc/mounts').read() or exit(3)"
# To fill such a volume would end other tests' pods too.
HAS_THE_NODES_MEMORY = (
    "import os, shutil; node = os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE'); "
    "assert shutil.disk_usage('/dev/shm').total > 0.9 * node"
)
TORCHRUN = ["torchrun", "--num-workers", "8"]
RAY = ["ray", "start", "--object-store-memory=100000000"]
ENDS = {"command": ["true"]}


class Case(NamedTuple):
    finding: str | None
    pod: dict
    outcome: str  # of the job; or "refused: WORDS" of the API server; or "event: WORDS"


def _unmounted(job=None, **more):
    return container(job or fill(96), mounts=(), **more)


def _mounted_as(job, **mount):
    return container(job, mounts=[MOUNT | mount], args=TORCHRUN)


CASES = {
    "no medium": Case(
        f"{IGNORED} certain", pod(container(IS_IN_MEMORY), volume={"emptyDir": {}}), ON_DISK
    ),
    "no source": Case(f"{IGNORED} certain", pod(container(IS_IN_MEMORY), volume={}), ON_DISK),
    "a medium in lower case": Case(
        f"{IGNORED} certain",
        pod(container(), volume={"emptyDir": {"medium": "memory"}}),
        "event: unknown storage medium",
    ),
    "a claim": Case(
        f"{IGNORED} possible",
        pod(container(IS_IN_MEMORY), volume={"persistentVolumeClaim": {"claimName": "disk"}}),
        ON_DISK,
    ),
    "a size in GB": Case(
        f"{IGNORED} certain", pod(container(), volume=in_memory("1GB")), "refused: quantities must"
    ),
    "a size in g": Case(
        f"{IGNORED} certain", pod(container(), volume=in_memory("1g")), "refused: quantities must"
    ),
    "a size beside emptyDir": Case(
        f"{IGNORED} certain",
        pod(container(fill(48)), volume=in_memory() | {"sizeLimit": "32Mi"}),
        "done",
    ),
    "a medium beside emptyDir": Case(
        f"{IGNORED} certain",
        pod(container(IS_IN_MEMORY), volume={"emptyDir": {}, "medium": "Memory"}),
        ON_DISK,
    ),
    "Docker's field": Case(f"{IGNORED} certain", pod(_unmounted(shm_size="1Gi")), "SIGBUS"),
    "not mounted": Case(f"{IGNORED} likely", pod(_unmounted(), volume=in_memory("1Gi")), "SIGBUS"),
    "mounted in an init container": Case(
        f"{IGNORED} likely",
        pod(_unmounted(), volume=in_memory("1Gi"), initContainers=[container(name="init", **ENDS)]),
        "SIGBUS",
    ),
    "mounted elsewhere": Case(
        f"{IGNORED} likely",
        pod(_mounted_as(fill(96), mountPath="/dev/shmem"), volume=in_memory("1Gi")),
        "SIGBUS",
    ),
    "a size in millibytes": Case(
        f"{SMALL} certain", pod(container(fill(1)), volume=in_memory("512m")), "SIGBUS"
    ),
    "a size in bytes": Case(
        f"{SMALL} certain", pod(container(fill(1)), volume=in_memory("512")), "SIGBUS"
    ),
    "a need and no volume": Case(f"{SMALL} likely", pod(_unmounted(args=TORCHRUN)), "SIGBUS"),
    "only another container mounts it": Case(
        f"{SMALL} likely",
        pod(_unmounted(args=["torchrun"]), container(name="side"), volume=in_memory("1Gi")),
        "SIGBUS",
    ),
    "a size below the need": Case(
        f"{SMALL} likely", pod(container(fill(95), args=RAY), volume=in_memory("80Mi")), "SIGBUS"
    ),
    "no such volume": Case(f"{UNAVAILABLE} certain", pod(container()), 'refused: Not found: "shm"'),
    "read-only": Case(
        f"{UNAVAILABLE} likely",
        pod(_mounted_as(fill(1), readOnly=True), volume=in_memory("1Gi")),
        "1",
    ),
    "a size above the limit": Case(
        f"{LIMIT} likely", pod(container(fill(128), "128Mi"), volume=in_memory("1Gi")), "OOMKilled"
    ),
    "a size above the pod's limit": Case(
        f"{LIMIT} likely",
        pod(container(fill(128)), volume=in_memory("1Gi"), resources=limited("128Mi")),
        "OOMKilled",
    ),
    "a size above its user's limit, and below the pod's": Case(
        f"{LIMIT} likely",
        pod(
            container(fill(150), "128Mi"),
            container("", "256Mi", "side", ()),
            volume=in_memory("160Mi"),
        ),
        "OOMKilled",
    ),
    "a size equal to the limit": Case(
        f"{LIMIT} possible",
        pod(container(fill(128), "128Mi"), volume=in_memory("128Mi")),
        "OOMKilled",
    ),
    "no size": Case(
        f"{LIMIT} possible", pod(container(fill(128), "128Mi"), volume=in_memory()), "OOMKilled"
    ),
    "no size and no limit": Case(
        f"{LIMIT} possible", pod(container(HAS_THE_NODES_MEMORY), volume=in_memory()), "done"
    ),
    "a size of 0": Case(
        f"{LIMIT} possible", pod(container(fill(128), "128Mi"), volume=in_memory("0")), "OOMKilled"
    ),
    "a limit in MB": Case(
        f"{LIMIT} certain",
        pod(container("", "512MB"), volume=in_memory("64Mi")),
        "refused: quantities must",
    ),
    "a limit in millibytes": Case(
        f"{LIMIT} certain",
        pod(container(resources={"limits": {"memory": "512m"}}), volume=in_memory("64Mi")),
        "event: no space left on device",
    ),
    # What lint accepts has to work.
    "a size that fits": Case(
        None, pod(container(fill(128), "256Mi", args=TORCHRUN), volume=in_memory("128Mi")), "done"
    ),
    "a path with a slash at its end": Case(
        None, pod(_mounted_as(fill(96), mountPath="/dev/shm/"), volume=in_memory("1Gi")), "done"
    ),
    "the host's": Case(None, pod(_unmounted(args=TORCHRUN), hostIPC=True), "done"),
}
