"""Gathers the facts about this process's environment or, from outside, about another's."""

from __future__ import annotations

import contextlib
import os
import resource
import stat
import subprocess
from pathlib import Path

from shmharness.diagnose.doctor import accounting, cgroups, procfs, syscall_probes
from shmharness.diagnose.doctor.facts import Facts, Shm
from shmharness.diagnose.doctor.usage import ShmUsage

_FIRST = Path("/proc/1")
# The first platform whose variables are all set wins. `NAME=value` asks for that value.
_PLATFORM_VARIABLES = [
    ("lambda", "AWS_LAMBDA_FUNCTION_NAME"),
    ("gitlab-kubernetes", "GITLAB_CI KUBERNETES_SERVICE_HOST"),
    ("kubernetes", "KUBERNETES_SERVICE_HOST"),
    *(("sagemaker", name) for name in ("TRAINING_JOB_ARN", "SAGEMAKER_APP_TYPE")),
    ("fargate", "AWS_EXECUTION_ENV=AWS_ECS_FARGATE"),
    ("ecs", "AWS_EXECUTION_ENV=AWS_ECS_EC2"),
    *(("managed", name) for name in ("KAGGLE_KERNEL_RUN_TYPE", "COLAB_RELEASE_TAG", "DYNO")),
    ("github", "GITHUB_ACTIONS"),
    ("gitlab", "GITLAB_CI"),
    ("slurm", "SLURM_JOB_ID"),
]
_PLATFORM_FILES = {
    "/run/.containerenv": "podman",
    "/.dockerenv": None,
    "/run/systemd/system": "host",
}


def probe_local() -> Facts:
    """Return the facts about this process's environment, including which system calls work."""
    facts = Facts(platform=_own_platform(), is_gvisor=procfs.is_gvisor())
    probe_process(Path("/proc", procfs.link(procfs.SELF) or "self"), facts)
    if facts.is_gvisor:
        _probe_gvisor_limits(facts)
    else:
        facts.somaxconn = procfs.number(Path("/proc/sys/net/core/somaxconn"))
    if _is_sidecar():
        facts.is_memory_known = False
        facts.unchecked.append(
            "the limits of process 1, which is in another container: those above are doctor's "
            "own. From outside, run doctor with --container or --pod"
        )
        theirs = [each.device for each in procfs.mounts(_FIRST) if each.point == "/dev/shm"]
        # In a pod that shares its processes, the first is a placeholder and not the application.
        is_pause = procfs.read(_FIRST / "comm").strip() == "pause"
        if facts.shm and theirs[-1:] != [facts.shm.device] and not is_pause:
            facts.mark_incomplete("the /dev/shm of process 1, which is not this one: mount it here")
    syscall_probes.probe_all(facts)
    return facts


def _probe_gvisor_limits(facts: Facts) -> None:
    """Use getrlimit, because gVisor's /proc shows no limits, and a somaxconn that has no effect."""
    kinds = resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE
    limits = (resource.getrlimit(kind)[0] for kind in kinds)
    facts.open_files_limit, facts.file_size_limit = (n if n >= 0 else None for n in limits)
    facts.unchecked.append("somaxconn, and other processes' limits: gVisor does not show them")


def _is_sidecar() -> bool:
    """Return whether process 1 has another root file system and other cgroups than this one."""
    ours, theirs = (
        (
            [mount.device for mount in procfs.mounts(process) if mount.point == "/"],
            procfs.read(process / "cgroup"),
        )
        for process in (procfs.SELF, _FIRST)
    )
    return all(other and other != own for own, other in zip(ours, theirs))


def _own_platform() -> str | None:
    present = {*os.environ, *map("=".join, os.environ.items())}
    named = [platform for platform, names in _PLATFORM_VARIABLES if present >= set(names.split())]
    named_by_file = (platform for path, platform in _PLATFORM_FILES.items() if os.path.exists(path))
    return named[0] if named else next(named_by_file, None)


def probe_process(process: Path, facts: Facts, container_id: str = "") -> None:
    """Add to `facts` what /proc and the cgroups show about a process's environment.

    `container_id` is the id of the process's container, if doctor runs outside it.
    """
    status = procfs.status(process)
    if not status:
        facts.mark_incomplete("limits, mounts and processes: /proc cannot be read")
    if "Uid" in status:
        facts.uid = int(status["Uid"].split()[1])
    if "Cpus_allowed" in status:
        facts.cpus = bin(int(status["Cpus_allowed"].replace(",", ""), 16)).count("1")
    facts.host_cpus = os.cpu_count()
    facts.network_namespace = procfs.link(process / "ns/net")

    facts.open_files_limit = procfs.soft_limit(process, "Max open files")
    facts.file_size_limit = procfs.soft_limit(process, "Max file size")
    facts.max_map_count = procfs.number(Path("/proc/sys/vm/max_map_count"))
    facts.yama_scope = procfs.number(Path("/proc/sys/kernel/yama/ptrace_scope"))

    directory = process / "root/dev/shm" if container_id else Path("/dev/shm")
    _probe_shm(process, directory, facts)
    _probe_cgroups(process, facts, container_id)
    started = procfs.start_time(process if container_id else _FIRST)
    ShmUsage(facts, process, directory, started).collect(_system_v_table(process, facts))
    if facts.memory and facts.memory.used is not None:  # the scan has found the files' ages
        cgroups.count_files_of_others(facts.memory, facts.shm)


def _system_v_table(process: Path, facts: Facts) -> str:
    """Return the kernel's list of the System V segments in the process's IPC namespace."""
    if procfs.link(process / "ns/ipc") == procfs.link(procfs.SELF / "ns/ipc"):
        return procfs.read(accounting.SYSTEM_V_TABLE)
    command = ["nsenter", f"--ipc={process}/ns/ipc", "cat", str(accounting.SYSTEM_V_TABLE)]
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        facts.unchecked.append("detached System V segments: that needs root, and nsenter")
        return ""


def _probe_cgroups(process: Path, facts: Facts, container_id: str) -> None:
    memory, cpu = (cgroups.of_container(name, process, container_id) for name in ("memory", "cpu"))
    if cgroups.has_memory_controller(memory):
        facts.memory, facts.oom_kills = cgroups.memory(memory, facts.shm), cgroups.oom_kills(memory)
        if cgroups.hides_parents(memory):
            facts.is_memory_known = facts.memory is not None
            facts.unchecked.append("a memory limit on a parent cgroup: none can be seen from here")
        if facts.memory and (facts.memory.owner == "hidden parent" or _is_in_pod(facts, memory)):
            facts.unchecked.append("what other containers under the same memory limit use")
    else:
        facts.is_memory_known = False
        record = facts.mark_incomplete if container_id else facts.unchecked.append
        record("the memory limit, its use and OOM kills: its memory cgroup cannot be seen")
    if cpu:
        facts.cpu_quota = cgroups.cpu_quota(cpu)
    elif not container_id:  # otherwise the engine's setting stands
        facts.is_cpu_quota_known = False
        facts.unchecked.append("the CPU quota: its CPU cgroup cannot be seen")


def _is_in_pod(facts: Facts, memory: list[Path]) -> bool:
    """Return whether the limit may be a whole pod's, which each container sees as its own."""
    return facts.platform in ("kubernetes", "gitlab-kubernetes") and len(memory) == 1


def _probe_shm(process: Path, directory: Path, facts: Facts) -> None:
    # The last of several mounts is on top. Without one, /dev/shm is at most a directory in /dev.
    by_point = {mount.point: mount for mount in procfs.mounts(process)}
    mount = by_point.get("/dev/shm") or by_point.get("/dev") or by_point.get("/")
    shm = Shm(None)
    if mount:
        shm = Shm(None, file_system=mount.file_system, options=",".join(mount.options))
        shm.device, shm.read_only = mount.device, "ro" in mount.options
    try:
        space = os.statvfs(directory)
        shm.mode = stat.S_IMODE(directory.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        facts.has_shm, facts.shm = False, None
        return
    except PermissionError:
        facts.mark_incomplete("the free space in /dev/shm, and who holds it: run this as root")
        with contextlib.suppress(IndexError, ValueError):
            shm.size = int(shm.options.split("size=")[1].partition("k")[0]) << 10
    else:
        if space.f_blocks:  # a tmpfs of size 0 has no limit
            shm.size, shm.free = space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize
        shm.free_inodes = space.f_favail if space.f_files else None
    facts.shm = shm if facts.has_shm else None
