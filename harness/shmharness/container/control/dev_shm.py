"""Fills or wipes a cell's own /dev/shm. It raises RuntimeError rather than touch the host's."""

import errno
import os
from pathlib import Path

from shmharness.diagnose.doctor import procfs
from shmharness.model.observe import SHM

BALLAST = "shmharness-ballast"  # the file that takes up the free space


def _check_own(host_device: int | None) -> None:
    """Raise unless /dev/shm is a whole tmpfs, and is not the host's."""
    mounts = procfs.mounts(procfs.SELF)
    kinds = [(mount.root, mount.file_system) for mount in mounts if mount.point == str(SHM)]
    if SHM.stat().st_dev == host_device or kinds[-1:] != [("/", "tmpfs")]:
        raise RuntimeError("this /dev/shm is the host's or someone's directory, and is left alone")


def fill(host_device: int | None) -> bool:
    """Allocate all the free space to the ballast file. Return whether none is left."""
    _check_own(host_device)
    with open(SHM / BALLAST, "ab") as ballast:
        for _ in range(100):  # the workload may be taking and freeing space meanwhile
            space = os.statvfs(SHM)
            if not (free := space.f_bavail * space.f_frsize):
                return True
            try:
                os.posix_fallocate(ballast.fileno(), ballast.seek(0, os.SEEK_END), free)
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
    return False


def empty() -> None:
    """Release the space that `fill` took."""
    (SHM / BALLAST).unlink(missing_ok=True)


def wipe(host_device: int | None) -> bool:
    """Delete every file, as logind's RemoveIPC does. Return whether a planted file is gone."""
    _check_own(host_device)
    (SHM / BALLAST).touch()
    for directory, _, names in os.walk(SHM):
        for name in names:
            Path(directory, name).unlink(missing_ok=True)
    return not (SHM / BALLAST).exists()
