"""Observes a user's command from the host, triggers its fault and enforces its timeout."""

import contextlib
import dataclasses
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import pydantic

from shmharness.host.engines.base import Exit, Launch, UnmetConditionsError
from shmharness.host.user_command.server import Driver, Stage
from shmharness.model import monitor_files
from shmharness.model.cell import MAIN, Cell
from shmharness.model.conditions import mismatches, probe_cell, unsupported_under_gvisor
from shmharness.model.job import Job
from shmharness.model.outcome import FaultRecord, ObservedContainer, ShmUse
from shmharness.util.polling import wait_until
from shmharness.util.sizes import amount

T = TypeVar("T")
_POLL_SECONDS = 0.05
_REPORT_SECONDS = 20
_READ_BYTES = 16 << 20
_USE, _FAULT = pydantic.TypeAdapter(ShmUse), pydantic.TypeAdapter(FaultRecord)
_KINDS, _FACTS = pydantic.TypeAdapter(dict[str, int]), pydantic.TypeAdapter(ObservedContainer)


@dataclass
class Observation:
    """What the supervisor and the watcher saw of one run of a command."""

    exit: Exit | None = None  # None if the command had to be stopped
    stage: Stage = "main"  # whose exit that is, or what was running at the timeout
    oom_killed: bool = False  # the command, or any of its workers
    use: ShmUse | None = None
    fault: FaultRecord | None = None
    own_memory: int | None = None
    shared_memory: int | None = None
    peaks_by_kind: dict[str, int] = field(default_factory=dict)
    bytes_before_fault: int | None = None  # the length of its output when the fault was triggered
    is_verified: bool = True  # whether its conditions were checked from inside
    platform: str = "docker"  # the one to write fixes for


class _FaultTrigger:
    """Times a fault: `fault_at` seconds after the first call, or after `fault_after` is printed."""

    def __init__(self, cell: Cell, log: Path) -> None:
        self._cell, self._log = cell, log
        self._count_from: float | None = None
        self._read_to = 0

    def is_due(self) -> bool:
        if self._count_from is None and self._log.exists():  # an empty text is found at once
            text = self._cell.fault_after.encode()
            with self._log.open("rb") as log:
                log.seek(max(0, self._read_to - len(text)))
                self._count_from = time.monotonic() if text in log.read(_READ_BYTES) else None
                self._read_to = log.tell()
        return (
            self._count_from is not None
            and time.monotonic() >= self._count_from + self._cell.fault_at
        )


def supervise(
    launch: Launch,
    job: Job,
    directory: Path,
    cancelled: threading.Event,
    on_progress: Callable[[str], None],
) -> Observation | None:
    """Wait until the command exits or times out, and return what was observed.

    Returns None if `cancelled` is set first. Raises UnmetConditionsError if the container does not
    have the settings that the cell asks for. `on_progress` is given the state at each poll.
    """
    cell, log = job.cell, directory / f"{MAIN}.log"
    container = _verify_container(job, directory)
    observed, trigger = Observation(is_verified=bool(container)), _FaultTrigger(cell, log)
    deadline = launch.started + cell.timeout
    with _driving(launch, cell, directory) as driver:
        while (exit_ := launch.poll()) is None and time.monotonic() < deadline:
            observed.stage = driver.stage if driver else "main"
            if driver and not driver.is_alive():
                observed.stage, exit_ = driver.stop_server()
                break
            # A server's fault waits for its load.
            is_pending = cell.fault and observed.bytes_before_fault is None
            if is_pending and observed.stage != "ready" and trigger.is_due():
                observed.bytes_before_fault = log.stat().st_size
                launch.post_note(monitor_files.INJECT)
            launch.serve_request()
            on_progress(_describe_progress(cell, observed.stage, directory))
            if cancelled.wait(_POLL_SECONDS):
                return None
        else:
            observed.stage = "main" if exit_ else observed.stage
    # If the harness was delayed, the container has enforced the timeout itself, with SIGKILL.
    was_stopped = exit_ == Exit(128 + signal.SIGKILL) and time.monotonic() > deadline
    observed.exit = None if was_stopped else exit_
    launch.stop()
    observed.oom_killed = bool((last := launch.poll()) and last.oom_killed)
    # The host counts all memory of gVisor's processes as shared, so their own use is unknown.
    if container and not container.is_gvisor:
        observed.own_memory, observed.shared_memory = launch.memory.peak, launch.memory.shared_peak
    launch.post_note(monitor_files.STOP)
    if launch.is_watched:
        wait_until((directory / monitor_files.USAGE).exists, _REPORT_SECONDS)
    # The watcher uses the wall clock, because a sandbox has its own monotonic clock.
    started = time.time() - (time.monotonic() - launch.started)
    if use := _read(directory / monitor_files.USAGE, _USE):
        offset = started - use.began
        timeline = [(round(max(0, at - offset), 3), used) for at, used in use.timeline]
        observed.use = dataclasses.replace(use, began=0.0, timeline=timeline)
    if fault := _read(directory / monitor_files.FAULT, _FAULT):
        observed.fault = dataclasses.replace(fault, seconds=round(fault.seconds - started, 3))
    observed.peaks_by_kind = _read(directory / monitor_files.KINDS, _KINDS) or {}
    if driver:
        driver.join(_REPORT_SECONDS)  # it ends with the container, and then its log is complete
    return observed


@contextlib.contextmanager
def _driving(launch: Launch, cell: Cell, directory: Path) -> Iterator[Driver | None]:
    if not cell.runs_server:
        yield None
        return
    driver = Driver(launch, cell, directory)
    driver.start()
    try:
        yield driver
    finally:
        driver.abandoned.set()


def _describe_progress(cell: Cell, stage: Stage, directory: Path) -> str:
    words = [] if stage == "main" else [f"running --{stage}"]
    if cell.conditions.ipc != "host" and (use := _read(directory / monitor_files.PROGRESS, _USE)):
        words.append(f"peak {amount(use.peak_bytes)} of {amount(use.size)}")
    return ", ".join(words) or "its peak is not measured"


def _verify_container(job: Job, directory: Path) -> ObservedContainer | None:
    if not (container := _read(directory / monitor_files.FACTS, _FACTS)):
        return None
    if container.is_gvisor and (reason := unsupported_under_gvisor(job.cell)):
        raise UnmetConditionsError(reason)
    if unmet := mismatches(dataclasses.replace(job, cell=probe_cell(job.cell)), [container]):
        raise UnmetConditionsError("; ".join(problem.detail for problem in unmet))
    return container


def _read(path: Path, parser: pydantic.TypeAdapter[T]) -> T | None:
    return parser.validate_json(path.read_bytes()) if path.exists() else None
