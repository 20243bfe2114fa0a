"""Runs cells on an engine, several at once."""

import contextlib
import dataclasses
import functools
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import pydantic

from shmharness.container.faults.registry import FAULTS
from shmharness.host import live_logs
from shmharness.host.engines import scratch
from shmharness.host.engines.base import Engine, Exit, Launch, LaunchError, UnmetConditionsError
from shmharness.host.matrix.requirements import missing_requirement
from shmharness.host.results import cores, masking, out_directory
from shmharness.host.results.results_json import CellResult, Run
from shmharness.host.user_command.supervisor import supervise
from shmharness.host.user_command.verdict import evaluate
from shmharness.model import adapters
from shmharness.model.cell import MAIN, Cell
from shmharness.model.job import Job
from shmharness.model.outcome import FILE_NAME as OUTCOME_FILE
from shmharness.model.outcome import Outcome
from shmharness.util.errors import CannotRunError

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 20  # a cell times out by itself, and then collects the stacks of its processes
_OUTCOME = pydantic.TypeAdapter(Outcome)
_INTERRUPTED = Outcome.because("not-run", "interrupted", "the run was interrupted")


@dataclass
class Runner:
    """Runs cells on an engine, and saves their logs under `out`.

    Setting `cancelled` stops the running cells and skips the rest, and both get the verdict
    `not-run`. `on_start`, `on_progress` and `on_end` are called for each run, from worker threads.
    So is `on_output`, if it is given, with the new lines of the logs.
    """

    engine: Engine
    out: Path
    cancelled: threading.Event
    on_start: Callable[[Cell], None]
    on_progress: Callable[[Cell, str], None]
    on_end: Callable[[Cell, Run], None]
    on_output: Callable[[str], None] | None = None
    keep_cores: bool = False

    def run(self, cells: Sequence[Cell], seeds: Sequence[int], jobs: int) -> list[CellResult]:
        """Run each cell once for each seed, `jobs` at a time, and return results in cell order.

        A cell that cannot be launched raises no error: its verdict is `not-run` or `unknown`. An
        adapter that does not follow the interface ends the run with CannotRunError.
        """
        with ThreadPoolExecutor(jobs) as pool:
            futures = [
                [pool.submit(self._run, cell, *run) for run in enumerate(seeds, 1)]
                for cell in cells
            ]
            try:
                return [
                    CellResult.of(_as_stored(cell), [_result_of(future) for future in runs])
                    for cell, runs in zip(cells, futures, strict=True)
                ]
            except BaseException:
                self.cancelled.set()
                raise

    def _run(self, cell: Cell, number: int, seed: int) -> Run:
        if self.cancelled.is_set():
            return self._with_origin(Run(seed, _INTERRUPTED))
        self.on_start(cell)
        started = time.monotonic()
        engine = self.engine
        reason = engine.why_unsupported(cell)
        reason = reason or missing_requirement(cell, engine.capabilities, engine.image)
        if cell.fault and cell.adapter != adapters.OURS and (why := FAULTS[cell.fault].only_ours):
            run = Run(seed, Outcome.because("not-run", adapters.LEFT_OUT, adapters.ONLY_OURS + why))
        elif reason:
            run = Run(seed, Outcome.because("not-run", "engine", reason))
        else:
            run = self._launch(cell, seed, Path(out_directory.CELLS, cell.id, str(number)))
        run.seconds = round(time.monotonic() - started, 2)
        for problem in run.outcome.problems:
            if problem.check == adapters.BROKEN:
                self.cancelled.set()
                raise CannotRunError(f"the adapter {cell.adapter} does not work: {problem.detail}")
        self.on_end(cell, run)
        return self._with_origin(run)

    def _with_origin(self, run: Run) -> Run:
        run.image, run.replay_options = self.engine.image, self.engine.replay_options
        return run

    def _launch(self, cell: Cell, seed: int, log_directory: Path) -> Run:
        capabilities = self.engine.capabilities
        job = Job(cell, seed, capabilities.ipc_namespace, capabilities.shm_device, self.keep_cores)
        started = time.time()
        run = Run(seed, _INTERRUPTED, folder=str(log_directory))
        on_progress = functools.partial(self.on_progress, cell)
        with contextlib.ExitStack() as cleanup:
            directory = cleanup.enter_context(scratch.shared_directory())
            if self.on_output:
                cleanup.enter_context(live_logs.follow(cell, directory, self.on_output))
            try:
                with self.engine.launch(job, directory) as launch:
                    run.warnings, run.node = launch.warnings, launch.node
                    if cell.runs_command:
                        observed = supervise(launch, job, directory, self.cancelled, on_progress)
                    else:
                        exit_ = self._wait_for_exit(launch, cell)
                # The logs and files are complete only after the launch has been closed.
                if cell.runs_command and observed:
                    observed.platform = self.engine.platform
                    outcome = evaluate(cell, observed, directory)
                elif cell.runs_command:
                    outcome = _INTERRUPTED
                elif isinstance(exit_, Outcome):
                    outcome = exit_
                else:
                    outcome = _read_outcome(directory, exit_)
                if launch.log_gap:  # only now, or it would count as the command's last line
                    run.warnings.append(launch.log_gap)
                    with (directory / f"{MAIN}.log").open("a") as log:
                        log.write(f"\n[{launch.log_gap}]\n")
            except UnmetConditionsError as error:
                unmet = Outcome.because("not-run", "conditions", str(error))
                outcome = _INTERRUPTED if self.cancelled.is_set() else unmet
            except LaunchError as error:
                outcome = Outcome.because("unknown", "launch", str(error))
            except Exception:  # the other cells' results are still worth having
                outcome = Outcome.because("unknown", "harness", traceback.format_exc())
            out_directory.save_logs(directory, self.out / log_directory, cell.variables())
            if self.keep_cores:  # a user's command leaves them in its own working directory
                own = Path(cell.directory).glob("*") if cell.directory else ()
                cores.save([*directory.rglob("*"), *own], started, self.out / log_directory)
        run.outcome = masking.mask_outcome(outcome, cell.variables())
        run.commands = self.engine.shell_commands(dataclasses.replace(job, cell=_as_stored(cell)))
        return run

    def _wait_for_exit(self, launch: Launch, cell: Cell) -> Exit | Outcome:
        """Return the cell's exit, or an outcome if it timed out or the run was cancelled."""
        deadline = time.monotonic() + cell.timeout + _GRACE_SECONDS
        while (exit_ := launch.poll()) is None:
            if cell.fault and FAULTS[cell.fault].uses_engine:
                launch.serve_request()
            if self.on_output:
                launch.update_logs()
            self.on_progress(cell, "")
            if self.cancelled.wait(_POLL_SECONDS):
                return _INTERRUPTED
            if time.monotonic() > deadline:
                return Outcome.because("fail", "hang", f"not done after {cell.timeout:g} s")
        return exit_


def _result_of(future: Future[Run]) -> Run:
    """Wait in short steps, as a signal that misses the wait is handled only when the wait ends."""
    while not wait([future], _POLL_SECONDS).done:
        pass
    return future.result()


def _as_stored(cell: Cell) -> Cell:
    """Return the cell without its variables' values, but with the names that a replay needs."""
    return masking.mask_cell(cell, cell.variables())


def _read_outcome(directory: Path, exit_: Exit) -> Outcome:
    try:
        return _OUTCOME.validate_json((directory / OUTCOME_FILE).read_bytes())
    except (FileNotFoundError, pydantic.ValidationError):
        return Outcome.because("fail", "crash", f"the cell {exit_} before it had a verdict")
