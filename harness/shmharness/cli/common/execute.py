"""Runs cells and writes their reports, for `matrix`, `replay`, `run` and `size`."""

import contextlib
import dataclasses
import datetime
import importlib.metadata
import signal
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from shmharness.host import build, report, shell
from shmharness.host.engines.base import Engine, EngineOptions
from shmharness.host.engines.registry import choose_engine
from shmharness.host.report import phrases
from shmharness.host.report.console import make_console, show_results
from shmharness.host.report.progress import LiveProgress
from shmharness.host.results import cores, out_directory
from shmharness.host.results.masking import mask_cell
from shmharness.host.results.results_json import CellResult, Results, kernels_of
from shmharness.host.runner import Runner
from shmharness.model.cell import Cell
from shmharness.model.job import Job
from shmharness.util.text import as_text


def _cancel_on_signals(cancelled: threading.Event) -> None:
    """Have Ctrl-C, SIGTERM and SIGHUP set the event.

    The signals raise no exception, so not even a second Ctrl-C can interrupt a clean-up.
    """
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def cancel(*_: object) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: None)
        cancelled.set()

    for number in numbers:
        signal.signal(number, cancel)


class Execution:
    """One subcommand's use of an engine: runs cells, shows progress and writes the reports."""

    def __init__(self, engine: Engine, out: Path, cancelled: threading.Event, *, as_json: bool):
        self.cancelled = cancelled
        self._engine, self._out = engine, out
        self._console = make_console(stderr=as_json)
        self._started, self._clock = datetime.datetime.now(datetime.UTC), time.monotonic()
        self._show_engine()

    def _show_engine(self) -> None:
        message = f"Engine: {self._engine.name} ({self._engine.note})"
        self._console.print(as_text(message), style="bold")

    def default_jobs(self, cells: Sequence[Cell]) -> int:
        """Return how many of these cells the engine's CPUs can run at once."""
        cpus_each = 4 if any(cell.runs_pytorchs_tests for cell in cells) else 1
        return min(len(self._engine.capabilities.cpus) // cpus_each or 1, 16)

    def run(
        self,
        cells: Sequence[Cell],
        seeds: Sequence[int],
        jobs: int = 1,
        *,
        live: bool = False,
        keep_cores: bool = False,
    ) -> list[CellResult]:
        """Run each cell once for each seed, `jobs` at a time, and print progress or `live` logs."""
        for line in phrases.grouped(
            {cell.id: cell.conditions.ignored_settings() for cell in cells}
        ):
            self._console.print(line, style="yellow")
        if keep_cores and (message := cores.warning(self._engine.capabilities.core_pattern)):
            self._console.print(as_text(f"warning: {message}"), style="yellow")
        with LiveProgress(self._console, len(cells) * len(seeds)) as progress:
            show = self._console.out if live else None
            runner = Runner(
                self._engine,
                self._out,
                self.cancelled,
                progress.on_start,
                progress.on_progress,
                progress.on_end,
                show,
                keep_cores,
            )
            return runner.run(cells, seeds, jobs)

    def write_reports(self, cell_results: list[CellResult], **more: Any) -> Results:
        """Write, print and return the results. `more` has further fields of `Results`."""
        results = Results(
            engine=self._engine.name,
            engine_note=self._engine.note,
            python=self._engine.capabilities.python,
            commit=self._engine.capabilities.commit,
            version=importlib.metadata.version("shmtransport"),
            kernel=kernels_of(cell_results, self._engine.capabilities.kernel),
            started=self._started.isoformat(timespec="seconds"),
            seconds=round(time.monotonic() - self._clock, 1),
            cells=cell_results,
            **more,
        )
        report.write_all(results, self._out)
        show_results(self._console, results, self._out)
        self._show_engine()
        if count := sum(cell.needs_docker for cell in cell_results):
            message = f"{count} of {len(cell_results)} cells need Docker, and were not run."
            self._console.print(message, style="bold yellow")
        return results

    def show_cores(self, results: Results) -> None:
        """Print a gdb command for each core file that was kept."""
        lines = [
            "  " + cores.gdb_command(core, cell.spec.image or run.image)
            for cell in results.cells
            for run in cell.runs
            for core in cores.kept_in(self._out / run.folder)
        ]
        found = "Core files are not masked, and may hold secrets. To open them, oldest first:"
        self._console.out(found if lines else "No core file was kept.", *lines, sep="\n")


@contextlib.contextmanager
def open_execution(choice: EngineOptions, out: Path, *, as_json: bool) -> Iterator[Execution]:
    """Lock the directory `out`, open the engine, and yield an `Execution`.

    This removes the previous run's reports, so call it only after the input has been validated.
    """
    # Held until the command ends: the reports are written after the engine is closed.
    click.get_current_context().with_resource(out_directory.claim(out))
    _cancel_on_signals(choice.cancelled)
    with choose_engine(choice) as engine:
        yield Execution(engine, out, choice.cancelled, as_json=as_json)


def _matched_no_test(cell: CellResult) -> bool:
    return [problem.check for problem in cell.worst.outcome.problems] == ["tests"]


def execute(
    cells: Sequence[Cell],
    seeds: Sequence[int],
    *,
    matrix: str,
    choice: EngineOptions,
    out: Path,
    as_json: bool,
    live: bool = False,
    keep_cores: bool = False,
    jobs: int | None = 1,
    shard: tuple[int, int] = (1, 1),
    ignore_needs_docker: bool = False,
    optional: Collection[str] = (),
    quarantine: Mapping[str, str] | None = None,
) -> int:
    """Run the cells, write the reports, and return the command's exit status.

    With `jobs` None, as many cells run at once as the engine's CPUs allow. The cells that
    `optional` names are left out of the results if they have no matching test, unless that leaves
    none. `quarantine` has reasons, by id. After Ctrl-C, it still writes the reports, and then
    raises click.Abort.
    """
    if not (choice.image or all(cell.image for cell in cells)):
        build.refuse_if_stale()
    choice = dataclasses.replace(choice, command_image=cells[0].image if cells else None)
    with open_execution(choice, out, as_json=as_json) as execution:
        cell_results = execution.run(
            cells, seeds, jobs or execution.default_jobs(cells), live=live, keep_cores=keep_cores
        )
    unmatched = {cell.id for cell in cell_results if _matched_no_test(cell)}.intersection(optional)
    cell_results = [cell for cell in cell_results if cell.id not in unmatched] or cell_results
    cell_results = [cell.in_quarantine((quarantine or {}).get(cell.id)) for cell in cell_results]
    results = execution.write_reports(cell_results, matrix=as_text(matrix), shard=shard)
    if keep_cores:
        execution.show_cores(results)
    if as_json:
        click.echo(results.to_json())
    if execution.cancelled.is_set():
        raise click.Abort
    return results.exit_status(ignore_needs_docker=ignore_needs_docker)


def open_shell(cell: Cell, seed: int, *, choice: EngineOptions, keep_cores: bool) -> int:
    """Run a shell in the cell's containers, and return its exit status. No results are written."""
    if not (choice.image or cell.image):
        build.refuse_if_stale()
    _cancel_on_signals(choice.cancelled)
    with choose_engine(choice) as engine:
        host = engine.capabilities
        click.echo(shell.advice(mask_cell(cell, cell.variables())), err=True)
        job = Job(cell, seed, host.ipc_namespace, host.shm_device, keep_cores)
        if (status := shell.run_shell(engine, job, choice.cancelled)) is None:
            raise click.Abort
    return status
