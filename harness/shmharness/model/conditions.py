"""Checks that a cell's containers are what the cell asked for. It does no I/O.

An engine may ignore a setting silently. The cell would then pass without testing anything, so a
mismatch makes it `not-run`.
"""

import dataclasses
import mmap
from collections.abc import Iterator

from shmharness.model.cell import DEFAULT_SHM_SIZE, Cell
from shmharness.model.job import ANY_NODE, Job
from shmharness.model.outcome import ObservedContainer, Problem

_Comparison = tuple[str, object, object]  # a description, the requested value, the observed one
_FIRST_IPC_NAMESPACE = "ipc:[4026531839]"  # the same on every machine
_PROBE_MEMORY, _PROBE_CPUS = 32 << 20, 0.5
# The `docker` options that are checked, or that affect a check. Others, such as `init` or a
# group's name, may work only in the command's own image.
_PROBE_OPTIONS = (
    *("cap_add", "cap_drop", "cgroup_parent", "cgroupns", "pids_limit", "runtime"),
    *("security_opt", "sysctls", "userns_mode"),
)


def probe_cell(cell: Cell) -> Cell:
    """Return the cell as it applies to the probe container.

    A command's image may have no Python, so a separate container with the same options checks the
    conditions. That probe gets at least the memory and CPU that Python needs. It keeps only a
    numeric user, because a name may exist only in the command's image.
    """
    asked = cell.conditions
    docker = {name: value for name, value in asked.docker.items() if name in _PROBE_OPTIONS}
    if str(asked.docker.get("memswap_limit")) == "-1":  # other values need swap accounting to work
        docker["memswap_limit"] = -1
    conditions = dataclasses.replace(
        asked,
        memory=asked.memory and max(asked.memory, _PROBE_MEMORY),
        cpus=asked.cpus and max(asked.cpus, _PROBE_CPUS),
        user=asked.user if (asked.user or "").replace(":", "").isdigit() else None,
        docker=docker,
    )
    return dataclasses.replace(cell, conditions=conditions, pass_env=[])


def unsupported_under_gvisor(cell: Cell) -> str | None:
    """Return why the cell cannot run under gVisor, or None if no reason is known in advance."""
    conditions = cell.conditions
    modifies_shm = conditions.shm == "full" or cell.fault in ("shm-fill", "shm-wipe")
    # A command shares /dev/shm with its watcher only if both use the engine's default runtime.
    is_shared = (
        "runtime" not in conditions.docker if cell.runs_command else conditions.ipc != "private"
    )
    limitations = {
        "no socket in a directory joins two containers": conditions.share,
        "no cgroup shows the limit": conditions.memory or conditions.cpus,
        "no process can write to another's memory": cell.fault == "scribble",
        "no process is told that it was preempted": cell.fault == "cpu",
        "no container can see another's processes": cell.signals_processes,
        "a shared /dev/shm cannot be told from the host's": modifies_shm and is_shared,
    }
    return next(
        (f"under gVisor, {limitation}" for limitation, applies in limitations.items() if applies),
        None,
    )


def mismatches(job: Job, containers: list[ObservedContainer]) -> list[Problem]:
    """Return a problem for each condition that the observed containers do not meet."""
    conditions = job.cell.conditions
    comparisons = [
        (f"in {role}, {what}", asked, found)
        for role, facts in zip(conditions.containers, containers, strict=True)
        for what, asked, found in _container_comparisons(job, facts)
    ]
    if conditions.share:
        comparisons += _pair_comparisons(job, *containers)
    return [
        Problem("conditions", f"{what} should be {asked}, and is {found}")
        for what, asked, found in comparisons
        if asked != found
    ]


def _container_comparisons(job: Job, facts: ObservedContainer) -> Iterator[_Comparison]:
    """Yield the comparisons that concern one container."""
    conditions = job.cell.conditions
    has_hosts_ipc = not facts.is_gvisor and facts.ipc_namespace == job.host_ipc_namespace
    size = conditions.real_shm_size
    if job.host_ipc_namespace == ANY_NODE:
        # A node may be a container itself. Then its /dev/shm shows, in place of the pod's default.
        has_nodes_shm = conditions.ipc == "host" and facts.shm_size != DEFAULT_SHM_SIZE
        has_hosts_ipc = facts.ipc_namespace == _FIRST_IPC_NAMESPACE or has_nodes_shm
        size = conditions.pod_shm_size
    yield "having the host's ipc", conditions.ipc == "host", has_hosts_ipc
    if not conditions.mounts_own_shm:
        yield "having a /dev/shm", conditions.ipc != "none", facts.shm_size is not None
    if size:
        if conditions.asked_shm_size:  # engines differ in their defaults
            yield "the size of /dev/shm", size + -size % mmap.PAGESIZE, facts.shm_size
        yield "/dev/shm being read-only", conditions.shm == "read-only", facts.shm_read_only
        yield "/dev/shm being full", conditions.shm == "full", facts.shm_free == 0
    if conditions.memfd == "denied":
        yield "memfd being allowed", False, facts.memfd_allowed
    if conditions.user:
        yield "the user", int(conditions.user.partition(":")[0]), facts.uid
    if conditions.read_only:
        yield "the root being read-only", True, facts.root_read_only
    if conditions.drop_capabilities:
        yield "having capabilities", False, facts.has_capabilities
    if memory := conditions.memory_limit:
        yield "the memory limit", memory - memory % mmap.PAGESIZE, facts.memory_limit
        if "memswap_limit" not in conditions.docker:
            yield "being able to swap past it", False, facts.may_swap
    if (max_pids := conditions.docker.get("pids_limit", 0)) > 0:
        yield "the limit on processes", max_pids, facts.pids_limit
    if conditions.cpus:
        yield (
            "the CPU quota",
            round(conditions.cpus, 2),
            facts.cpu_quota and round(facts.cpu_quota, 2),
        )
    if conditions.one_cpu:
        yield "the number of CPUs", 1, facts.cpu_count
    for name, value in conditions.docker.get("sysctls", {}).items():
        yield name, " ".join(str(value).split()), " ".join(facts.sysctls[name].split())


def _pair_comparisons(
    job: Job, main: ObservedContainer, peer: ObservedContainer
) -> Iterator[_Comparison]:
    """Yield the comparisons of what two containers share."""
    conditions = job.cell.conditions
    yield "sharing ipc", conditions.shares_ipc, main.ipc_namespace == peer.ipc_namespace
    if conditions.real_shm_size:
        yield "sharing /dev/shm", conditions.shares_ipc, main.shm_device == peer.shm_device
    same_network = main.network_namespace == peer.network_namespace
    yield "sharing the network namespace", conditions.share in ("network", "pod"), same_network
