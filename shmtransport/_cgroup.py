"""How much memory and CPU time this process's cgroups can give.

Allocating past the limit brings the OOM killer, not an error, so the room has to be looked up.
"""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_NO_LIMIT = 1 << 62  # version 1 writes "no limit" as a number above this


class Headroom(NamedTuple):
    free: int
    limit: int


class _Files(NamedTuple):
    limit: str
    usage: str
    stat_prefix: str


_FILES = {
    "cgroup": _Files("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    "cgroup2": _Files("memory.max", "memory.current", ""),
}


def headrooms(proc: Path = Path("/proc/self")) -> Iterator[Headroom]:
    """Yield the room under each limit that applies, in this cgroup and those above it."""
    for folder, kind in _cgroups(proc, "memory"):
        files = _FILES[kind]
        limit = _read(folder / files.limit).strip()
        if limit.isdigit() and int(limit) < _NO_LIMIT:
            stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            cache = sum(
                int(stat.get(f"{files.stat_prefix}{age}_file", 0)) for age in ("active", "inactive")
            )
            used = int(_read(folder / files.usage) or 0) - cache
            yield Headroom(int(limit) - used, int(limit))


def usable_cpus(proc: Path = Path("/proc/self")) -> float:
    """How many CPUs this process can keep busy without being throttled."""
    cpus = float(len(os.sched_getaffinity(0)))
    for folder, kind in _cgroups(proc, "cpu"):
        names = ["cpu.max"] if kind == "cgroup2" else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        match " ".join(_read(folder / name) for name in names).split():
            case [quota, period] if quota.isdigit():
                cpus = min(cpus, int(quota) / int(period))
    return cpus


def _cgroups(proc: Path, controller: str) -> Iterator[tuple[Path, str]]:
    memberships = {}
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)

    for line in _read(proc / "mountinfo").splitlines():
        if " - cgroup" not in line:
            continue
        fields = line.split()
        root, mount_point, kind = fields[3], Path(fields[4]), fields[fields.index("-") + 1]
        if kind in memberships and (kind == "cgroup2" or controller in fields[-1].split(",")):
            mine = memberships[kind]
            below = mine.relative_to(root) if mine.is_relative_to(root) else PurePosixPath()
            for level in (below, *below.parents):
                yield mount_point / level, kind


def _read(path: Path) -> str:
    """A file that is absent or closed to us sets no limit. Other errors hide one, so they count."""
    try:
        return path.read_text(errors="surrogateescape")
    except (FileNotFoundError, PermissionError):
        return ""
