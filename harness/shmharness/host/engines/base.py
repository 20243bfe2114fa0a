"""The interface between the runner and an engine."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from shmharness.host.engines.memory_watch import MemoryWatch
from shmharness.model import monitor_files
from shmharness.model.capabilities import Capabilities
from shmharness.model.cell import Cell
from shmharness.model.job import Job
from shmharness.util.polling import wait_until


class LaunchError(Exception):
    """The engine failed while it ran a cell, so the cell's verdict is `unknown`."""


class UnmetConditionsError(Exception):
    """The engine cannot provide what a cell asks for, so the cell's verdict is `not-run`."""


@dataclass(frozen=True)
class EngineOptions:
    """The user's choice of an engine. The first six fields are the flags of the same names."""

    engine: str | None = None
    image: str | None = None  # whose Python the harness's own code runs on
    context: str | None = None
    namespace: str | None = None
    pod_template: Path | None = None
    start_timeout: float | None = None
    command_image: str | None = None  # that of the user's command, which may have shmharness too
    cancelled: threading.Event = field(default_factory=threading.Event)  # ends an engine's waits


class Exit(NamedTuple):
    """The main container's exit code, and whether a process in it was OOM-killed."""

    code: int
    oom_killed: bool = False

    def __str__(self) -> str:
        return "ran out of memory" if self.oom_killed else f"exited with {self.code}"


class Launch:
    """The running containers of one cell. An engine overrides what does not happen by itself."""

    def __init__(self, directory: Path, *, is_watched: bool = False, node: str | None = None):
        self._directory = directory
        self.is_watched = is_watched  # whether a command's /dev/shm is sampled
        self.node = node  # the machine, if the engine has several
        self.warnings: list[str] = []  # the engine's warnings about these containers
        self.log_gap = ""  # once it is closed, why the main container's log may not be whole
        self.started = time.monotonic()  # when the main container started
        self.memory = MemoryWatch()  # an engine starts it if it sees the main container's cgroup

    def poll(self) -> Exit | None:
        """Return the main container's exit, or None while it runs."""
        raise NotImplementedError

    def execute(self, line: str, log: Path) -> int:
        """Run a shell line beside a user's command, with its output in `log`. Return its status.

        It ends with the main container at the latest.
        """
        raise NotImplementedError

    def post_note(self, name: str) -> None:
        """Create an empty file of `monitor_files` in the cell's directory, for its monitor."""
        (self._directory / name).touch()

    def terminate(self) -> None:
        """Send a user's command the signal that `docker stop` would send first."""
        self.post_note(monitor_files.TERMINATE)

    def stop(self) -> None:
        """Kill a user's command, unless the watcher does that on this engine."""

    def serve_request(self) -> None:
        """Kill, start or pause a container, if the cell has asked for that."""

    def update_logs(self) -> None:
        """Bring the logs in the cell's directory up to date, while the containers still run."""


class Engine(Protocol):
    """Starts the containers of cells. Several threads may call it at once."""

    name: str  # the value of --engine
    platform: str  # the one that fixes are written for
    replay_options: list[str]  # without these flags, `replay` does not use this engine
    note: str  # its version and other details, for the reports
    image: str | None  # the image whose Python the cells run, or None for this machine's
    capabilities: Capabilities  # the programs, packages and CPUs that cells can use

    def why_unsupported(self, cell: Cell) -> str | None:
        """Return why this engine cannot run the cell, or None if it can."""

    def launch(self, job: Job, directory: Path) -> AbstractContextManager[Launch]:
        """Start the cell's containers, and remove them when the block ends.

        By then, `directory` holds the files that the cell wrote, and a ROLE.log for each container.
        With `job.shell`, the shell gets this process's input and output, and `Launch.poll` gives
        its exit. Raises UnmetConditionsError or LaunchError.
        """

    def shell_commands(self, job: Job) -> list[str]:
        """Return shell commands that reproduce `launch`, for the report."""


def wait_for_watcher(directory: Path, role: str, is_alive: Callable[[], bool]) -> None:
    """Wait until the container with this role is ready, so that it misses none of the command.

    Raises LaunchError if it exits first, or is not ready in time.
    """
    ready = directory / f"{role}-{monitor_files.READY}"
    wait_until(lambda: ready.exists() or not is_alive())
    if not ready.exists():
        raise LaunchError(f"the {role} container did not start; see {role}.log")
