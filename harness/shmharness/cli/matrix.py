import os
from pathlib import Path

import click

from shmharness.cli import options


@click.command()
@click.argument("name", metavar="[NAME or FILE]", default="default")
@options.out
@options.engine
@click.option(
    "--only",
    metavar="PATTERN",
    multiple=True,
    help="Only these cells: an id, a glob or part of an id. May be repeated.",
)
@click.option(
    "--shard", metavar="I/N", default="1/1", type=options.parse_shard, help="Only part I of N."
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
    "--jobs",
    type=click.IntRange(1, 32),
    help="Cells at once. By default: one for each CPU, or each four with the RPC suite.",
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

    cells = select(load(name), only, shard)
    cpus_each = 4 if any(cell.runs_pytorchs_tests for cell in cells) else 1
    return execute(
        cells,
        range(seed, seed + repeat),
        matrix=Path(name).stem,
        engine_name=engine,
        out=out,
        as_json=as_json,
        jobs=jobs or min(len(os.sched_getaffinity(0)) // cpus_each or 1, 16),
        shard=shard,
    )
