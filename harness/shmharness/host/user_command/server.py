"""Takes a server through its life: waits until it is ready, applies the load, and stops it."""

import signal
import threading
from pathlib import Path
from typing import Literal

from shmharness.host.engines.base import Exit, Launch, LaunchError
from shmharness.model.cell import Cell
from shmharness.util.errors import CannotRunError
from shmharness.util.polling import wait_until

# Which part of a cell was running. Its output is in STAGE.log.
Stage = Literal["main", "ready", "drive"]
CANNOT_START = (126, 127)  # a shell's statuses for a program that is missing or not executable
CRASHES = [128 + each for each in (signal.SIGBUS, signal.SIGSEGV, signal.SIGABRT, signal.SIGILL)]
_RETRY_SECONDS = 0.2
_STOP_SECONDS = 10  # as `docker stop` waits
_EXIT_SECONDS = 2


class Driver(threading.Thread):
    """Repeats a cell's `ready` until it succeeds, and then runs its `drive`.

    When the thread has ended, `status` is the exit status of the line that `stage` names.
    """

    def __init__(self, launch: Launch, cell: Cell, directory: Path) -> None:
        super().__init__(daemon=True)
        self._launch, self._cell, self._directory = launch, cell, directory
        self.stage: Stage = "ready" if cell.ready else "drive"
        self.status: int | None = None
        self._error: Exception | None = None
        self.abandoned = threading.Event()

    def run(self) -> None:
        """Run the lines."""
        try:
            self._run_lines()
        except (LaunchError, CannotRunError) as error:
            self._error = error

    def _run_lines(self) -> None:
        status = 0
        while self._cell.ready and (status := self._execute(self._cell.ready)):
            if status in CANNOT_START or self.abandoned.wait(_RETRY_SECONDS):
                break
        if self._cell.drive and not status:
            self.stage = "drive"
            status = self._execute(self._cell.drive)
        self.status = status

    def _execute(self, line: str) -> int:
        return self._launch.execute(line, self._directory / f"{self.stage}.log")

    def stop_server(self) -> tuple[Stage, Exit]:
        """Stop the server in good order. Return whose exit is the cell's, and that exit."""
        launch = self._launch
        if self.status is None:
            raise LaunchError(f"the engine failed while it ran --{self.stage}: {self._error}")
        if self.status:  # perhaps because the server died, which the engine notices a little later
            wait_until(launch.poll, _EXIT_SECONDS)
        if early := launch.poll():
            return "main", early
        launch.terminate()
        if not wait_until(launch.poll, _STOP_SECONDS):
            launch.warnings.append(
                f"the server still ran {_STOP_SECONDS} s after its stop signal, and was killed; "
                "give it a handler, or choose another signal with --docker stop-signal=NAME"
            )
        if (last := launch.poll()) and last.code in CRASHES:
            return "main", last
        return self.stage, Exit(self.status)
