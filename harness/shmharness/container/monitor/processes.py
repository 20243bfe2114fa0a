"""Finds the processes of a user's command, and sends them signals."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from shmharness.diagnose.doctor import procfs
from shmharness.model.job import DIRECTORY, OUT
from shmharness.util.polling import wait_until

# These are children of the command, but not workers.
_HELPERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
_INITS = ("docker-init", "catatonit", "podman-init")
_PTRACE_ATTACH, _PTRACE_DETACH, _PTRACE_SEIZE, _PTRACE_O_EXITKILL = 16, 17, 0x4206, 0x10_0000


class Process(NamedTuple):
    """A live process. Sorting puts the oldest first."""

    started: int
    pid: int
    parent: int
    command_line: str

    def __str__(self) -> str:
        return f"pid {self.pid}, {self.command_line[:100]}"


def of_command(command: int) -> list[Process]:
    """Return the command and its workers, oldest first. `command` may be an init above it."""
    found = []
    for path in procfs.processes():
        fields = procfs.stat_fields(path)
        line = procfs.read(path / "cmdline").replace("\0", " ").strip()
        if fields and fields[0] != "Z":  # fields 19 and 1 are `starttime` and `ppid` in proc(5)
            found.append(Process(int(fields[19]), int(path.name), int(fields[1]), line))
    if procfs.read(Path(f"/proc/{command}/comm")).strip() in _INITS:
        command = min((each.pid for each in found if each.parent == command), default=0)
    tree = [each for each in found if each.pid == command]
    for parent in tree:
        tree += (each for each in found if each.parent == parent.pid)
    workers = (each for each in tree[1:] if not any(name in each.command_line for name in _HELPERS))
    return [*tree[:1], *sorted(workers)]


def command_in_pod() -> int:
    """Return the command's pid, or 0. Of a pod's containers, only its own mounts OUT."""
    pids = (
        int(path.name)
        for path in procfs.processes()
        if f" {DIRECTORY}/{OUT} " in procfs.read(path / "mountinfo")
    )
    return min(pids, default=0)


def send(processes: Iterable[Process], number: signal.Signals) -> None:
    """Send a signal to each of the processes that still exists."""
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            if process.pid == 1 and number == signal.SIGSTOP:
                _stop_process_1()
            else:
                os.kill(process.pid, number)


def _stop_process_1() -> None:
    """Process 1 ignores a SIGSTOP from its own namespace, but not the one that ptrace sends."""
    if _ptrace_process_1(_PTRACE_ATTACH, 0):
        status = os.waitpid(1, 0)[1]
        _ptrace_process_1(_PTRACE_DETACH, os.WSTOPSIG(status))  # that delivers the signal


def kill_process_1_on_exit() -> None:
    """Have the kernel kill process 1 when this process exits. It would ignore our SIGKILL."""
    _ptrace_process_1(_PTRACE_SEIZE, _PTRACE_O_EXITKILL)


def _ptrace_process_1(request: int, data: int) -> bool:
    return bool(ctypes.CDLL(None).ptrace(*map(ctypes.c_long, (request, 1, 0, data))) == 0)


def have_stopped(processes: list[Process]) -> bool:
    """Wait briefly for any of the processes to stop, which proves that SIGSTOP reached it."""
    paths = [Path(f"/proc/{each.pid}") for each in processes]
    return wait_until(lambda: any("T" in procfs.status(p).get("State", "") for p in paths), 2)


@contextlib.contextmanager
def stopped(processes: list[Process]) -> Iterator[None]:
    """Keep the processes stopped during the block."""
    send(processes, signal.SIGSTOP)
    try:
        yield
    finally:
        send(processes, signal.SIGCONT)
