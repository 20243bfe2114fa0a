"""The engine that runs cells in plain Linux namespaces, for machines that have no Docker.

A cell is one `unshare` process, in which `container.namespace_init` sets up the mounts. Cells that
need a second container, a cgroup limit or an image are not supported.
"""

import contextlib
import json
import os
import resource
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from shmharness.container.faults.registry import FAULTS
from shmharness.diagnose.doctor import procfs
from shmharness.host.engines import base, mounts
from shmharness.host.engines.base import EngineOptions, Exit, UnmetConditionsError, wait_for_watcher
from shmharness.model import monitor_files
from shmharness.model.capabilities import detect
from shmharness.model.cell import MAIN, Cell
from shmharness.model.job import DIRECTORY, OUT, Job
from shmharness.model.outcome import NEEDS_DOCKER
from shmharness.util.errors import CannotRunError
from shmharness.util.log_file import copy_head_and_tail

_UNSHARE = ["unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
# The options of nsenter, and the files in /proc/PID/ns.
_NAMESPACES = {
    "user": "user",
    "mount": "mnt",
    "net": "net",
    "ipc": "ipc",
    "pid": "pid_for_children",
}
_DIRECTORY_PLACEHOLDER = "/CELL-DIRECTORY"
_CHUNK_BYTES = 1 << 16
_LAST_BYTES_SECONDS = 10


class NamespaceLaunch(base.Launch):
    """The `unshare` process of one cell."""

    def __init__(self, process: subprocess.Popen[bytes], job: Job, directory: Path) -> None:
        super().__init__(directory, is_watched=job.cell.conditions.ipc != "none")
        self._process, self._job = process, job

    def poll(self) -> Exit | None:
        """Return the exit of the `unshare` process, or None while it runs."""
        code = self._process.poll()
        return None if code is None else Exit(code)

    def execute(self, line: str, log: Path) -> int:
        """Run a shell line in the cell's namespaces and root, confined as the command is."""
        owner = Path(f"/proc/{self._process.pid}")
        nsenter = [
            "nsenter",
            "--preserve-credentials",
            f"--root={owner}/root{self._directory}/root",
        ]
        for option, name in _NAMESPACES.items():
            if procfs.link(owner / "ns" / name) != procfs.link(procfs.SELF / "ns" / name):
                nsenter.append(f"--{option}={owner}/ns/{name}")
        command = [*nsenter, *_init_command(self._job, str(self._directory)), line]
        with _logged_process(command, self._job, log) as process:
            return process.wait()


class NamespaceEngine:
    """Implements `base.Engine`. Raises CannotRunError if this user cannot create namespaces."""

    name, platform = "namespaces", "docker"
    image: str | None = None

    def __init__(self, note: str) -> None:
        self.note = note
        self.replay_options: list[str] = []
        self.capabilities = detect(mounts.SEARCH_PATH)
        self._unshare = _working_unshare()

    def why_unsupported(self, cell: Cell) -> str | None:
        """Return which of the cell's settings need Docker, or None if none does."""
        conditions = cell.conditions
        supported = {"environment", "working_dir"} if cell.runs_command else set()
        needs = {
            "a second container": conditions.share or conditions.ipc == "container",
            "a cgroup limit": conditions.memory_limit or conditions.cpus,
            "a network": conditions.network,
            "another user": conditions.user,
            "a read-only root": conditions.read_only,
            "dropped capabilities": conditions.drop_capabilities,
            "its docker options": conditions.docker.keys() - supported,
            "its variables": cell.pass_env and not cell.runs_command,
            "its image": cell.image,
            f"the fault {cell.fault}": cell.fault and FAULTS[cell.fault].uses_engine,
        }
        needed = [what for what, is_needed in needs.items() if is_needed]
        return f"{NEEDS_DOCKER}, for {' and '.join(needed)}" if needed else None

    def _command(self, job: Job, directory: str) -> list[str]:
        ipc = [] if job.cell.conditions.ipc == "host" else ["--ipc"]
        return [*self._unshare, *ipc, *_init_command(job, directory)]

    @contextlib.contextmanager
    def launch(self, job: Job, directory: Path) -> Iterator[NamespaceLaunch]:
        """Start the cell's `unshare` process, and kill its process group when the block ends."""
        if job.keep_cores and not resource.getrlimit(resource.RLIMIT_CORE)[1]:
            raise UnmetConditionsError("core files are forbidden here: `ulimit -Hc` is 0")
        command = self._command(job, str(directory))
        if job.shell:
            with subprocess.Popen(command, env=_environment(job)) as shell:
                try:
                    yield NamespaceLaunch(shell, job, directory)
                finally:
                    shell.kill()
            return
        with _logged_process(command, job, directory / f"{MAIN}.log") as process:
            if job.cell.runs_command:
                wait_for_watcher(directory, MAIN, lambda: process.poll() is None)
            yield NamespaceLaunch(process, job, directory)

    def shell_commands(self, job: Job) -> list[str]:
        """Return the `unshare` command, with a new temporary directory for the cell."""
        line = shlex.join(self._command(job, _DIRECTORY_PLACEHOLDER))
        return [line.replace(_DIRECTORY_PLACEHOLDER, '"$(mktemp -d)"', 1)]


def _init_command(job: Job, directory: str) -> list[str]:
    cell, working = job.cell, str(mounts.working_directory(job.cell) or "/")
    variables = mounts.command_environment(cell, f"{DIRECTORY}/{OUT}")
    container = {
        "mounts": {str(path): mode for path, mode in mounts.mounts_for(cell).items()},
        "environment": variables | mounts.environment(),
        "variables": variables,
        "directory": cell.conditions.docker.get("working_dir", working),
    }
    module = "shmharness.container.namespace_init"
    return [sys.executable, "-Pm", module, directory, json.dumps(container), job.to_json()]


def _environment(job: Job) -> dict[str, str]:
    variables = {monitor_files.VARIABLES: json.dumps(job.cell.variables())}
    return os.environ | mounts.environment() | variables


@contextlib.contextmanager
def _logged_process(command: list[str], job: Job, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Start a process with its output in `log`, and kill its process group when the block ends."""
    process = subprocess.Popen(
        command,
        bufsize=0,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=_environment(job),
        start_new_session=True,  # only the harness gets Ctrl-C
    )
    output = process.stdout
    assert output
    chunks = iter(lambda: output.read(_CHUNK_BYTES), b"")
    copier = threading.Thread(target=copy_head_and_tail, args=(chunks, log))
    copier.start()
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        copier.join(_LAST_BYTES_SECONDS)  # a shell line's background job may keep the pipe open
        output.close()


def open_engine(options: EngineOptions) -> contextlib.AbstractContextManager[NamespaceEngine]:
    """Return the engine. Raises CannotRunError with an image, or if namespaces are forbidden."""
    if options.image:
        raise CannotRunError("--image needs Docker, so it cannot go with --engine namespaces")
    return contextlib.nullcontext(NamespaceEngine("not Docker, as asked"))


def _working_unshare() -> list[str]:
    """Return an `unshare` command that works for this user.

    It tries without a user namespace first: root needs none, and the system may forbid them.
    """
    for command in (_UNSHARE, [*_UNSHARE, "--map-root-user"]):
        try:
            probe = [*command, "--ipc", "mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]
            subprocess.run(probe, check=True, capture_output=True, text=True)
            return command
        except FileNotFoundError:
            problem = "unshare, from util-linux, is not installed"
        except subprocess.CalledProcessError as error:
            problem = error.stderr.strip()
    raise CannotRunError(f"this user cannot make namespaces ({problem})")
