"""What is known about one container or machine. None means "not known" or "no limit".

The field names are the keys under `facts` in the output of `doctor --json`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from shmharness.diagnose.fixes import Situation
from shmharness.diagnose.programs import program_in

WORKS = "works"  # the value of a `*_trial` field if the call succeeded
_IN_MEMORY = ("tmpfs", "devtmpfs", "ramfs", "hugetlbfs")


@dataclass
class Shm:
    """The file system at /dev/shm. Sizes are in bytes."""

    size: int | None
    free: int | None = None
    free_inodes: int | None = None
    file_system: str = "tmpfs"
    options: str = ""
    mode: int | None = None
    device: str | None = None
    read_only: bool = False
    older_bytes: int = 0  # in files that are older than the container

    @property
    def used(self) -> int | None:
        """The bytes in use, if the size and the free space are both known."""
        return None if self.size is None or self.free is None else self.size - self.free


@dataclass
class ShmFile:
    """A file in /dev/shm, and the processes that have it open or mapped."""

    name: str
    size: int
    unlinked: bool = False
    holders: list[str] = field(default_factory=list)
    # "elsewhere" means that a process that doctor cannot see has it open. "unknown" means that no
    # visible process has, and that the kernel could not be asked about the others.
    held: Literal["here", "elsewhere", "no", "unknown"] = "unknown"


@dataclass
class Holder:
    """A process, and the bytes of each kind of shared memory that it has open or mapped."""

    process: str
    by_kind: dict[str, int]


@dataclass
class Exit:
    """The end of one run of a container."""

    time: str  # in UTC, as in 2026-01-31T12:00:00Z
    code: int | None
    oom_killed: bool = False
    was_stopped: bool = False  # by a signal from the engine, as with `docker stop`


@dataclass
class Memory:
    """A cgroup's memory limit and use, in bytes."""

    limit: int
    used: int | None = None  # without the caches that the kernel can take back
    shared: int | None = None
    # A hidden parent's limit is visible, but the use of its other children is not.
    owner: Literal["itself", "parent", "hidden parent", "pod"] = "itself"
    throttles: bool = False  # the limit is memory.high, which throttles and never kills
    charged_elsewhere: int = 0  # the part of `used` and of `shared` that no counter here shows

    @property
    def headroom(self) -> int:
        """The bytes left below the limit."""
        return max(0, self.limit - (self.used or 0))

    @property
    def spare(self) -> int:
        """The headroom, less a reserve for the program and for siblings that cannot be seen."""
        for_siblings = self.limit // 4 if self.owner == "hidden parent" else 0
        return self.headroom - for_siblings - min(max(self.limit // 4, 8 << 20), 64 << 20)


@dataclass
class Usage:
    """The process that is nearest to a limit, with its count of descriptors or mappings."""

    process: str
    count: int
    limit: int


@dataclass
class Facts:
    """Everything that the rules and the prediction are based on."""

    platform: str | None = None  # a key of PLATFORMS
    is_gvisor: bool = False
    uid: int | None = None
    network_namespace: str | None = None

    has_shm: bool = True
    shm: Shm | None = None
    files: list[ShmFile] = field(default_factory=list)  # the largest
    files_omitted: int = 0  # the number of files that `files` leaves out
    unlinked_bytes: int = 0
    unheld_files: int = 0
    unheld_bytes: int = 0
    asked_shm_size: int | None = None
    shm_owner: str | None = None  # the setting that overrides --shm-size, such as "--ipc host"

    by_kind: dict[str, int] = field(default_factory=dict)  # the keys are `accounting.KINDS`
    holders: list[Holder] = field(default_factory=list)  # all of them, the largest first
    detached_segments: int = 0  # of System V
    detached_bytes: int = 0

    restarts: int = 0  # by the restart policy
    exits: list[Exit] = field(default_factory=list)  # the oldest first

    memory: Memory | None = None
    is_memory_known: bool = True
    oom_kills: int | None = None
    cpu_quota: float | None = None
    is_cpu_quota_known: bool = True
    cpus: int | None = None
    host_cpus: int | None = None

    # The result of trying each call: WORKS, an errno's name, "SIGSYS", or None if it was not tried.
    shm_trial: str | None = None
    memfd_trial: str | None = None
    semaphore_trial: str | None = None
    unix_socket_trial: str | None = None
    vm_read_trial: str | None = None
    vm_read_refuser: Literal["seccomp", "yama", "kernel", "other"] | None = None
    yama_scope: int | None = None

    open_files_limit: int | None = None
    file_size_limit: int | None = None
    max_map_count: int | None = None
    most_descriptors: Usage | None = None
    most_mappings: Usage | None = None
    somaxconn: int | None = None

    unchecked: list[str] = field(default_factory=list)
    is_complete: bool = True

    @property
    def is_shm_in_memory(self) -> bool:
        """Whether /dev/shm is not on a disk. GVisor hides the real type of its file system."""
        return not self.shm or self.shm.file_system in _IN_MEMORY or self.is_gvisor

    def situation(self, need: int | None = None) -> Situation:
        """Return what a fix depends on. `need` is the bytes that a job will add to /dev/shm."""
        # The size of a disk that is mounted there says nothing about shared memory.
        shm, memory = self.shm if self.shm and self.is_shm_in_memory else Shm(None), self.memory
        situation = Situation(
            platform=self.platform,
            program=program_in(*(" ".join([file.name, *file.holders]) for file in self.files)),
            shm_size=shm.size,
            shm_used=shm.used,
            is_out_of_inodes=shm.free_inodes == 0,
            shm_owner=self.shm_owner,
            need=need and need + (shm.used or 0),
            open_files=self.open_files_limit,
            memory_limit=memory.limit if memory else None,
        )
        if memory and memory.used is not None:
            return situation._replace(own_memory=memory.used - (memory.shared or 0))
        return situation

    def mark_incomplete(self, what: str) -> None:
        """Record that a required check could not be made, so that doctor cannot exit with 0."""
        self.unchecked.append(what)
        self.is_complete = False

    def require_known_limits(self) -> None:
        """Mark the facts incomplete if a size or limit that `--need` depends on is unknown."""
        if self.has_shm and not self.shm:
            self.mark_incomplete("the need: the size of /dev/shm is not known")
        if not self.is_memory_known:
            self.mark_incomplete("the need: the memory limit is not known")
