"""How much memory and CPU time this process's cgroups can give.

An allocation past the limit does not fail: the process is killed. So free memory is read first.
"""

import contextlib
import functools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_NO_LIMIT = 1 << 62  # version 1 writes "no limit" as a number above this
_LEAST_LIMIT = re.compile(r"hierarchical_memory_limit (\d+)")
_SELF = Path("/proc/self")
SHARE = 4  # each part takes at most one in this many of the bytes that are left


class Headroom(NamedTuple):
    """The bytes that are free under one memory limit."""

    free: int
    limit: int

    def share(self, held: int) -> int:
        """Return how much one ring or buffer may hold in all, if it already holds `held` bytes."""
        # Without this, many parts would between them take all that the program needs to run.
        kept_back = min(max(self.limit // 4, 8 << 20), 64 << 20)
        return (self.free + held - kept_back) // SHARE


def headrooms(proc: Path = _SELF, shm: Path = Path("/dev/shm")) -> Iterator[Headroom]:
    """Yield the free memory under each limit that applies, in this cgroup and those above it."""
    levels = _cgroups(proc, "memory")
    if levels and levels[0][1] == "cgroup":  # one file then shows the least limit of all levels
        least = _LEAST_LIMIT.search(_read(levels[0][0], "memory.stat"))
        if least and int(least[1]) >= _NO_LIMIT:
            return
    for directory, kind in levels:
        if kind == "cgroup2":  # past memory.high, a process with no swap all but stops
            limit = min(_limit(directory, "memory.max"), _limit(directory, "memory.high"))
        else:
            limit = _limit(directory, "memory.limit_in_bytes")
        is_top = kind == "cgroup" and directory == levels[-1][0]
        if limit == _NO_LIMIT and not is_top:
            continue
        stat = {
            name: int(count)
            for name, count in map(str.split, _read(directory, "memory.stat").splitlines())
        }
        # A container sees the limit of a parent, but not what its siblings use of that.
        parents = stat.get("hierarchical_memory_limit", _NO_LIMIT) if is_top else _NO_LIMIT
        for_siblings = parents // SHARE if parents < limit else 0
        if (limit := min(limit, parents)) < _NO_LIMIT:
            used = _in_use(directory, kind, stat) + _charged_elsewhere(proc, shm, limit, stat)
            yield Headroom(limit - for_siblings - used, limit)


def may_hide_a_limit(proc: Path = _SELF) -> bool:
    """Whether a limit could apply that `headrooms` cannot see, as in a container on version 2."""
    levels = _cgroups(proc, "memory")
    # Only the real root of version 2 has no type.
    return not levels or (levels[-1][0] / "cgroup.type").exists()


def may_buffer(held: int, more: int = 0) -> bool:
    """Whether a buffer that holds `held` bytes stays within its share if it takes `more`."""
    return all(held + more <= headroom.share(held) for headroom in headrooms())


def _limit(directory: Path, name: str) -> int:
    text = _read(directory, name).strip()
    return min(int(text), _NO_LIMIT) if text.isdigit() else _NO_LIMIT


def _in_use(directory: Path, kind: str, stat: dict[str, int]) -> int:
    """Return the memory in use, less the caches that the kernel reclaims before it kills."""
    caches: tuple[str, ...]
    if kind == "cgroup2":
        usage, caches = "memory.current", ("active_file", "inactive_file", "slab_reclaimable")
        kernels = 0
    else:  # which does not say how much of the kernel's own memory is cache
        usage, caches = "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
        kernels = int(_read(directory, "memory.kmem.usage_in_bytes") or 0)
    return int(_read(directory, usage) or 0) - kernels - sum(stat.get(name, 0) for name in caches)


def _charged_elsewhere(proc: Path, shm: Path, limit: int, stat: dict[str, int]) -> int:
    """Files that a pod's earlier container left count against its limit, but not in this cgroup."""
    try:
        space = os.statvfs(shm)
    except OSError:
        return 0
    if space.f_blocks * space.f_frsize > limit:  # so it is not sized for this limit
        return 0
    used = (space.f_blocks - space.f_bfree) * space.f_frsize
    # This cgroup's count includes its memfds, so each new ring would hide more of those files.
    unaccounted = used - stat.get("total_shmem", stat.get("shmem", 0))
    older = sum(_old_size(*each) for each in _older_files(proc, shm))
    return max(unaccounted, min(older, used))


@functools.cache
def _older_files(proc: Path, shm: Path) -> list[tuple[str, float]]:
    """Return each file that is older than this container, and when the container started."""
    if not (fields := _read(proc.parent, "1/stat").rpartition(")")[2].split()):
        return []
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")
    started = time.time() - age
    paths: list[str] = []
    for parent, directories, names in os.walk(shm):
        directories[:] = (each for each in directories if not os.path.ismount(f"{parent}/{each}"))
        paths += (f"{parent}/{name}" for name in names)
    return [(path, started) for path in paths if _old_size(path, started)]


def _old_size(path: str, started: float) -> int:
    """Return the memory that a file takes, or 0 if it has gone or changed since that time."""
    with contextlib.suppress(OSError):
        if (status := os.lstat(path)).st_ctime < started:
            return status.st_blocks * 512
    return 0


def usable_cpus(proc: Path = _SELF) -> float:
    """How many CPUs this process can keep busy without being throttled."""
    cpus = float(len(os.sched_getaffinity(0)))
    for directory, kind in _cgroups(proc, "cpu"):
        names = ["cpu.max"] if kind == "cgroup2" else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        match " ".join(_read(directory, name) for name in names).split():
            case [quota, period] if quota.isdigit():
                cpus = min(cpus, int(quota) / int(period))
    return cpus


def _cgroups(proc: Path, controller: str) -> list[tuple[Path, str]]:
    """Return the directory and file system type of this cgroup, and of each visible parent."""
    return _find_cgroups(proc, _read(proc, "cgroup"), controller)


@functools.lru_cache(maxsize=2)  # every new ring asks, and listing the mounts is slow
def _find_cgroups(proc: Path, groups: str, controller: str) -> list[tuple[Path, str]]:
    memberships, levels = {}, []
    for line in groups.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)

    if "cgroup" in memberships:  # on a host with both, the controller is in version 1
        memberships.pop("cgroup2", None)
    for line in _read(proc, "mountinfo").splitlines():
        if " - cgroup" not in line:
            continue
        fields = line.split()
        root, mount_point, kind = fields[3], Path(fields[4]), fields[fields.index("-") + 1]
        if kind in memberships and (kind == "cgroup2" or controller in fields[-1].split(",")):
            mine = memberships[kind]
            below = mine.relative_to(root) if mine.is_relative_to(root) else PurePosixPath()
            levels += [(mount_point / level, kind) for level in (below, *below.parents)]
    return levels


def _read(directory: Path, name: str) -> str:
    """Return "" for an absent or forbidden file. Other errors may hide a limit, and raise."""
    try:
        with open(f"{directory}/{name}", "rb", buffering=0) as file:  # pathlib is far slower
            return os.fsdecode(file.read())
    except (FileNotFoundError, PermissionError):
        return ""
