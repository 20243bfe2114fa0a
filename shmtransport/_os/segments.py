"""Shared memory whose every page is reserved, so that touching it never raises SIGBUS.

A segment is a memfd or a file in /dev/shm. Its creator reserves as much as fits and writes a nonce
at its start. The peer gets its descriptor, or failing that its name, and calls `confirm`.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import re
import stat
import weakref
from collections.abc import Callable, Iterator
from typing import Self

from shmtransport import _native
from shmtransport._os import cgroup
from shmtransport._os.forks import close_in_children, no_fork
from shmtransport._os.waiting import call_last
from shmtransport._selection import UnavailableError, format_bytes

SHM_DIRECTORY = "/dev/shm"
MIN_SEGMENT_BYTES = max(8 << 10, mmap.PAGESIZE)

_NAME = re.compile(r"shmtransport-[0-9a-f]{32}")
# Linux's numbers, because conda's Python has no names for them.
_ADD_SEALS, _GET_SEALS = 1033, 1034
_SEALS = 0b111  # no shrinking, no growing and no further seals
# Under a limit, a segment grows by this part of its share at a time. Others may be growing too.
_STEPS = 16
_PROCESS_SHARE = 8  # all of one process's segments take at most one part in this many of a limit
_Limits = list[tuple[int, str]]  # each size, and the reason for it

_MORE_SHM = "raise --shm-size, or free some of it"
_MORE_MEMORY = "raise the container's --memory"
_MORE_DESCRIPTORS = "raise the limit on open files (ulimit -n, --ulimit nofile)"
_FIXES = {
    errno.EMFILE: _MORE_DESCRIPTORS,
    errno.ENFILE: "raise the system's limit on open files (fs.file-max)",
    errno.ETOOMANYREFS: _MORE_DESCRIPTORS,
    errno.EFBIG: "raise the limit on file size (ulimit -f, --ulimit fsize)",
    errno.ENOMEM: "raise the limits on memory and mappings (ulimit -v, vm.max_map_count)",
    errno.EAGAIN: "raise the limit on threads (--pids-limit, ulimit -u)",
    errno.ENOSPC: _MORE_SHM,
    errno.EROFS: "mount /dev/shm read-write",
    errno.EACCES: "give /dev/shm mode 1777, and run both ends as the same user",
    errno.ENOENT: "mount a tmpfs on /dev/shm (--ipc private, not --ipc none)",
}
_NOT_SHARED = (
    "the two ends do not share /dev/shm; on one host, start one container with --ipc shareable "
    "and the other with --ipc container:NAME"
)


@contextlib.contextmanager
def unavailable_on_error(action: str) -> Iterator[None]:
    """Turn a failed system call into the reason why a transport is not available."""
    try:
        yield
    except OSError as error:
        fix = _FIXES.get(error.errno or 0, "allow it in the sandbox or seccomp profile")
        raise UnavailableError(f"cannot {action} ({error.strerror}); {fix}") from error


class Segment(_native.File):
    """An open file of shared memory. `shrunk_because` says why it is smaller than was asked for.

    Open the descriptor with `call_last`, and hold `no_fork` until this object has it. If Ctrl-C
    then skips the end of its `with` block, it is removed when it is collected.
    """

    size = 0
    nonce = name = shrunk_because = ""

    def __init__(self, _descriptor: int, path: bytes | None = None, /) -> None:
        self.name = os.path.basename(path or b"").decode()
        close_in_children(self)

    def map(self, size: int, side: int, sides: int) -> _native.Mapping:
        """Map the segment. From then on, the core counts it among this process's rings."""
        mapping = _native.Mapping(self.descriptor, size, side, sides)
        _unmapped.pop(weakref.ref(self), None)
        return mapping

    def close(self) -> None:
        """Close the descriptor. The name stays until the end of the `with` block."""
        _unmapped.pop(weakref.ref(self), None)
        super().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self.remove()


# The bytes that each segment has claimed but not yet mapped. Several threads may be reserving.
_unmapped: dict[weakref.ref[Segment], int] = {}


@contextlib.contextmanager
def create_memfd(wanted: int) -> Iterator[Segment]:
    """Create a sealed memfd of up to `wanted` bytes, or raise `UnavailableError`."""
    with unavailable_on_error("call memfd_create"), no_fork:
        segment = Segment(call_last(_native.create_memfd))
    with segment:
        with unavailable_on_error("reserve a memfd"):
            _reserve(segment, wanted, _cgroup_limits)
            fcntl.fcntl(segment.descriptor, _ADD_SEALS, _SEALS)
        yield segment


@contextlib.contextmanager
def create_posix(wanted: int) -> Iterator[Segment]:
    """Create a file in /dev/shm of up to `wanted` bytes, or raise `UnavailableError`."""
    with unavailable_on_error(f"create a file in {SHM_DIRECTORY}"), no_fork:
        segment = _create_file()
    with segment:
        with unavailable_on_error(f"reserve space in {SHM_DIRECTORY}"):
            if segment.name:
                fcntl.flock(segment.descriptor, fcntl.LOCK_SH)
            space = _shm_limits(segment.descriptor)
            _reserve(segment, wanted, lambda held: [*space, *_cgroup_limits(held)])
        yield segment


def _create_file() -> Segment:
    try:
        return Segment(call_last(os.open, SHM_DIRECTORY, os.O_TMPFILE | os.O_RDWR, 0o600))
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:  # as under gVisor
            raise
    path = _path_of(_new_name())
    return Segment(call_last(os.open, path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600), path)


def _new_name() -> str:
    return f"shmtransport-{os.urandom(16).hex()}"


def _path_of(name: str) -> bytes:
    return os.fsencode(f"{SHM_DIRECTORY}/{name}")


def _shm_limits(descriptor: int) -> _Limits:
    space = os.fstatvfs(descriptor)
    free, total = space.f_bavail * space.f_frsize, space.f_blocks * space.f_frsize
    why = f"{SHM_DIRECTORY} has {format_bytes(free)} free of {format_bytes(total)}; {_MORE_SHM}"
    return [(free // cgroup.SHARE, why)] if total else []  # a tmpfs of size 0 has no limit


def _cgroup_limits(held: int) -> _Limits:
    limits, headrooms = [], list(cgroup.headrooms())
    # This is counted last, because other threads run while the cgroup's files are read.
    others = sum(_unmapped.values()) - held + _native.mapped_bytes()
    for headroom in headrooms:
        of_the_limit = f"of its memory limit of {format_bytes(headroom.limit)}; {_MORE_MEMORY}"
        left = f"the cgroup has {format_bytes(max(headroom.free + held, 0))} left {of_the_limit}"
        # A pod's other containers may have the same limit, and their use cannot be seen.
        taken = f"the cgroup has given this process's rings {format_bytes(others)} {of_the_limit}"
        limits += [(headroom.share(held), left), (headroom.limit // _PROCESS_SHARE - others, taken)]
    return limits


def _reserve(segment: Segment, wanted: int, limits: Callable[[int], _Limits]) -> None:
    """Grow the segment towards `wanted` bytes. `limits` is asked again before each step."""
    wanted += -wanted % mmap.PAGESIZE
    smallest, ceiling = min(wanted, MIN_SEGMENT_BYTES), (wanted, "")
    while segment.size < wanted:
        found = limits(segment.size)
        allowed, segment.shrunk_because = min([ceiling, *found])
        step = max(min(found)[0] // _STEPS, smallest) if found else wanted
        size = min(allowed, segment.size + step) // mmap.PAGESIZE * mmap.PAGESIZE
        if size < max(smallest, segment.size + 1):
            break
        try:
            _unmapped[weakref.ref(segment, _unmapped.pop)] = size
            os.posix_fallocate(segment.descriptor, 0, size)
            segment.size = size
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.ENOMEM, errno.EFBIG) or size == smallest:
                raise
            _unmapped[weakref.ref(segment)] = segment.size
            ceiling = max(size // 2, smallest), f"{error.strerror}; {_FIXES[error.errno]}"
    if not segment.size:
        raise UnavailableError(f"no room for a ring: {segment.shrunk_because}")
    segment.nonce = os.urandom(16).hex()
    os.pwrite(segment.descriptor, segment.nonce.encode(), 0)


def publish(segment: Segment) -> None:
    """Give the file a name. It is locked first, because a named file with no lock is an orphan."""
    name = _new_name()
    with unavailable_on_error(f"name a file in {SHM_DIRECTORY}"):
        fcntl.flock(segment.descriptor, fcntl.LOCK_SH)
        # Giving a dir_fd, which an absolute path then overrides, makes Python follow the link.
        source = f"/proc/self/fd/{segment.descriptor}"
        segment.path = path = _path_of(name)
        os.link(source, path, src_dir_fd=segment.descriptor)
        segment.name = name


def open_named(name: str, *, keep_name: bool = False) -> Segment:
    """Open the segment that the peer has published. `keep_name` leaves it for other processes."""
    if not _NAME.fullmatch(name):
        raise UnavailableError(f"the other end offered {name!r}, which is not a segment's name")
    with unavailable_on_error(f"open the other end's file in {SHM_DIRECTORY}"), no_fork:
        path, flags = _path_of(name), os.O_RDWR | os.O_NOFOLLOW
        try:
            return Segment(call_last(os.open, path, flags), None if keep_name else path)
        except FileNotFoundError:
            raise UnavailableError(_NOT_SHARED) from None


def confirm(segment: Segment, size: int, nonce: str, *, sealed: bool) -> None:
    """Check, before it is mapped, that this is the offered segment and that it cannot fault."""
    with unavailable_on_error("inspect the other end's segment"):
        status = os.fstat(segment.descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_size != size:
            problem = "does not have the size that it was said to have"
        elif status.st_blocks * 512 < size:
            problem = "has pages that are not reserved"
        elif sealed and fcntl.fcntl(segment.descriptor, _GET_SEALS) & _SEALS != _SEALS:
            problem = "is not sealed"
        elif os.pread(segment.descriptor, 32, 0) != nonce.encode():
            problem = "is not the one that it offered"
        else:
            return
    raise UnavailableError(f"the other end's segment {problem}")


def reclaim_orphans() -> None:
    """Remove what a process of this user left when it was killed during a handshake."""
    with contextlib.suppress(OSError):
        for path in map(_path_of, filter(_NAME.fullmatch, os.listdir(SHM_DIRECTORY))):
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with (
                contextlib.suppress(OSError),
                no_fork,
                Segment(call_last(os.open, path, flags)) as segment,
            ):
                if os.fstat(segment.descriptor).st_uid == os.geteuid():
                    fcntl.flock(segment.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.unlink(path)
