"""`shmharness size`."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

import click

from shmharness.cli.common import options
from shmharness.cli.common.command_options import CONTEXT, command_options


@click.command(context_settings=CONTEXT)
@click.option(
    "--repeat",
    type=click.IntRange(1, 10_000),
    default=3,
    metavar="N",
    help="Recommend only settings that passed N runs in a row. By default: 3.",
)
@options.live
@command_options
def size(
    settings: dict[str, Any], repeat: int, live: bool, out: Path, engine: str | None, as_json: bool
) -> int:
    """Find the --shm-size and the memory limit that a command needs.

    It runs the command several times: first to measure its peak use of shared memory, also with its
    consumer paused, and then to confirm the settings that it recommends.
    """
    from shmharness.cli.common.execute import open_execution
    from shmharness.host import build
    from shmharness.host.engines.base import EngineOptions
    from shmharness.host.matrix import loader
    from shmharness.host.results.results_json import CellResult
    from shmharness.host.user_command.sizing import NoSizeError, Search, Trial, max_size
    from shmharness.host.user_command.sizing_summary import summarise
    from shmharness.model.cell import Cell
    from shmharness.model.monitor_files import MAX_BACKLOG_SECONDS
    from shmharness.model.outcome import Outcome
    from shmharness.util.sizes import format_size

    def cell_for(trial: Trial, number: int) -> Cell:
        name = f"{number}-{format_size(trial.size) if trial.size else 'none'}"
        name += f"-memory-{format_size(trial.memory)}" if trial.memory else ""
        group = {"name": name + "-backlog" * trial.backlog, "memory": trial.memory}
        group |= {"shm_size": trial.size} if trial.size else {"ipc": "none"}
        (cell,) = loader.expand_groups([group], "size", settings)
        # Processes in another pid namespace are not the command's to stop.
        if trial.backlog and "pid_mode" not in cell.conditions.docker:
            timeout = cell.timeout + MAX_BACKLOG_SECONDS
            return dataclasses.replace(cell, fault="backlog", timeout=timeout)
        return cell

    def run(trial: Trial) -> Outcome:
        cells.extend(execution.run([cell_for(trial, len(cells) + 1)], [1], live=live))
        return cells[-1].worst.outcome

    if engine == "kubernetes":
        raise click.UsageError("`size` reads this machine's cgroups; on Kubernetes, use `run`")
    if cell_for(Trial(max_size()), 1).conditions.mounts_own_shm:
        raise click.UsageError("a mount on /dev/shm would undo every size that is tried")
    if "image" not in settings:
        build.refuse_if_stale()
    cells: list[CellResult] = []
    search, found = Search(run, max_size(), repeat), None
    with (
        open_execution(EngineOptions(engine), out, as_json=as_json) as execution,
        contextlib.suppress(NoSizeError),
    ):
        found = search.find()
    sizing = summarise(search, found)
    cells = [CellResult.of(cell.spec, cell.runs) for cell in cells]  # the search has judged them
    execution.write_reports(cells, matrix="size", sizing=sizing)
    if as_json:
        click.echo(json.dumps({**dataclasses.asdict(sizing), "runs": len(cells)}, indent=2))
    if execution.cancelled.is_set():
        raise click.Abort
    return 0 if found else 1 if cells[-1].outcome else 2
