import fnmatch
import importlib
import json

import click

from shmharness.cli import options


@click.command()
@click.argument("name", type=click.Choice(["pipe", "rpc", "broadcast", "allreduce", "store"]))
@click.option("--rounds", type=click.IntRange(min=1), default=7, show_default=True)
@click.option(
    "--seconds",
    type=click.FloatRange(min=0),
    default=0.4,
    show_default=True,
    help="The length of each measurement.",
)
@click.option("--only", metavar="PATTERN", default="", help="Only the cases whose names match.")
@options.as_json
def bench(name: str, rounds: int, seconds: float, only: str, as_json: bool) -> int:
    """Measure this project beside its peers."""
    from rich.console import Console

    from shmharness.bench import summary

    benchmark = importlib.import_module(f"shmharness.bench.{name}")
    cases = [case for case in benchmark.CASES if fnmatch.fnmatch(case.name, f"*{only}*")]
    if not cases:
        names = "; ".join(case.name for case in benchmark.CASES)
        raise click.UsageError(f"no case matches {only!r}; the cases are: {names}")
    with Console(stderr=True).status("") as status:
        figures = benchmark.run(cases, rounds, seconds, status.update)
    results = summary.summarise(name, figures)
    if as_json:
        click.echo(json.dumps(results, indent=2))
    else:
        summary.show(results, Console())
    return 0
