import os
import re
from pathlib import Path

import click

from shmharness.cli import options


def _parse_shard(_context: click.Context, _option: click.Parameter, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"write it as I/N, with I from 1 to N; not {text!r}")
    return int(match[1]), int(match[2])


@click.command()
@click.argument("name", metavar="[NAME or FILE]", default="default")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="shmharness-results",
    show_default=True,
    help="The folder for results, reports and logs.",
)
@options.engine
@click.option(
    "--only",
    metavar="PATTERN",
    multiple=True,
    help="Only these cells: an id, a glob or part of an id. May be repeated.",
)
@click.option(
    "--shard", metavar="I/N", default="1/1", callback=_parse_shard, help="Only part I of N."
)
@options.repeat
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    default=1,
    show_default=True,
    help="The first run's seed. Each repeat takes the next.",
)
@click.option(
    "--jobs", type=click.IntRange(1, 32), help="Cells at once. By default: one for each CPU."
)
@options.as_json
def matrix(
    name: str,
    out: Path,
    engine: str | None,
    only: tuple[str, ...],
    shard: tuple[int, int],
    repeat: int,
    seed: int,
    jobs: int | None,
    as_json: bool,
) -> int:
    """Run the suites over a matrix of container conditions."""
    from shmharness.cli.execute import execute
    from shmharness.matrix import load, select

    return execute(
        select(load(name), only, shard),
        range(seed, seed + repeat),
        matrix=Path(name).stem,
        engine_name=engine,
        out=out,
        as_json=as_json,
        jobs=jobs or min(len(os.sched_getaffinity(0)), 16),
        shard=shard,
    )
