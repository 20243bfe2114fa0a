"""The options with which `matrix` and `conform` choose cells, and what both then do."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from shmharness.cli.common import options

if TYPE_CHECKING:
    from shmharness.host.engines.base import EngineOptions
    from shmharness.model.cell import Cell

_OPTIONS = (
    options.out,
    options.engine,
    options.image,
    options.engine_choice,
    click.option(
        "--only",
        metavar="PATTERN",
        multiple=True,
        help="Run only the cells that match this id, glob or part of an id. May be repeated.",
    ),
    options.tests,
    options.examples,
    options.shard,
    options.repeat,
    click.option(
        "--seed",
        type=click.IntRange(min=0),
        default=1,
        show_default=True,
        help="The random seed of each cell's first run. Each repeat adds 1 to it.",
    ),
    click.option(
        "--jobs",
        type=click.IntRange(1, 256),
        help="How many cells run at once. By default: one for each CPU, or one for every four CPUs "
        "with PyTorch's suites, up to 16.",
    ),
    click.option(
        "--quarantine",
        "quarantine_file",
        metavar="FILE",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Run the cells that this file names, but count them neither as passed nor as failed. "
        "Each line has an id or a glob, and then a reason.",
    ),
    click.option(
        "--list", "only_list", is_flag=True, help="List the chosen cells, and run nothing."
    ),
    options.live,
    options.rebuild,
    options.as_json,
)


def matrix_options(function: Callable[..., int]) -> Callable[..., int]:
    """Add the options that `run_matrix` takes to a subcommand."""
    return functools.reduce(lambda inner, option: option(inner), reversed(_OPTIONS), function)


def run_matrix(
    cells: "list[Cell]",
    name: str,
    *,
    needs_no_docker: bool,
    out: Path,
    choice: "EngineOptions",
    only: tuple[str, ...],
    tests: str | None,
    examples: int | None,
    shard: tuple[int, int],
    repeat: int,
    seed: int,
    jobs: int | None,
    quarantine_file: Path | None,
    only_list: bool,
    live: bool,
    as_json: bool,
) -> int:
    """List or run the chosen cells, and return the exit status.

    With `needs_no_docker`, the whole matrix passes without the cells that need Docker.
    """
    from shmharness.cli.common.execute import execute
    from shmharness.host.matrix.loader import override_suites, select
    from shmharness.host.results import quarantine

    reasons = quarantine.read(quarantine_file, [c.id for c in cells]) if quarantine_file else None
    cells = select(cells, only, shard)
    if tests and (named := [cell.id for cell in cells if cell.id in only and not cell.runs_suite]):
        raise click.UsageError(f"-k selects from a suite, and {named[0]} runs none")
    cells = override_suites(cells, tests, examples)
    if only_list:
        _list(cells, as_json=as_json)
        return 0
    return execute(
        cells,
        range(seed, seed + repeat),
        matrix=name,
        choice=choice,
        out=out,
        as_json=as_json,
        live=live,
        jobs=jobs,
        shard=shard,
        quarantine=reasons,
        ignore_needs_docker=needs_no_docker and not only,  # cells that the user chose have to run
        # -k may match nothing in a cell, unless the user named that very cell.
        optional={cell.id for cell in cells if tests and cell.id not in only},
    )


def _list(cells: "list[Cell]", *, as_json: bool) -> None:
    from shmharness.host.report.phrases import describe_conditions, describe_workload
    from shmharness.host.results.masking import mask_cell
    from shmharness.util.text import as_text

    cells = [mask_cell(cell, cell.variables()) for cell in cells]
    if as_json:
        click.echo(json.dumps({"cells": list(map(dataclasses.asdict, cells))}, indent=1))
        return
    for cell in cells:
        about = f"{describe_workload(cell)}; {describe_conditions(cell.conditions)}"
        click.echo(as_text(f"{cell.id:40} {about}"))
