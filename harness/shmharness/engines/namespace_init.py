"""Runs first in a cell's new namespaces, and makes them what Docker would have."""

import ctypes
import errno
import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

from shmharness.cell import MAIN
from shmharness.inside.job import Job

_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2


def _mount(*arguments: object) -> None:
    subprocess.run(["mount", "--no-mtab", *map(str, arguments)], check=True)


def _remove_dev_shm(scratch: Path) -> None:
    scratch.mkdir()
    _mount("-t", "tmpfs", "tmpfs", scratch)
    for device in ("null", "zero", "random", "urandom"):
        (scratch / device).touch()
        _mount("--bind", f"/dev/{device}", scratch / device)
    _mount("--rbind", scratch, "/dev")


def _deny_memfd() -> None:
    instructions = [
        (0x20, 0, 0, 0),  # load the call's number
        (0x15, 0, 1, _MEMFD_CREATE[os.uname().machine]),  # unless it is this one, skip a line
        (0x06, 0, 0, 0x0005_0000 | errno.EPERM),  # fail it
        (0x06, 0, 0, 0x7FFF_0000),  # allow it
    ]
    code = ctypes.create_string_buffer(
        b"".join(struct.pack("HBBI", *each) for each in instructions)
    )
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(
        _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program
    ):
        raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")


def main(folder: str, job_json: str) -> None:
    job = Job.from_json(job_json)
    conditions = job.cell.conditions
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    if conditions.ipc == "none":
        _remove_dev_shm(Path(folder, "dev"))
    elif size := conditions.real_shm_size:
        access = "ro" if conditions.shm == "read-only" else "rw"
        _mount("-t", "tmpfs", "-o", f"{access},nosuid,nodev,noexec,size={size}", "shm", "/dev/shm")
    if conditions.one_cpu:
        os.sched_setaffinity(0, [job.cell.cpu(sorted(os.sched_getaffinity(0)))])
    if conditions.memfd == "denied":
        _deny_memfd()
    os.execv(sys.executable, [sys.executable, *job.arguments(MAIN, folder)])


if __name__ == "__main__":
    main(*sys.argv[1:])
