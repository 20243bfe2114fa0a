"""`shmharness bench`: a subcommand for each benchmark."""

import fnmatch
import importlib
import json
from pathlib import Path
from typing import Any

import click

from shmharness.cli import bench_inference
from shmharness.cli.common import options, plot_option

_COMPARISONS = {
    "pipe": "Compare pipes with MPI, iceoryx2 and a unix socket.",
    "aio": "Compare pipes in asyncio with asyncio's unix streams.",
    "rpc": "Compare PyTorch RPC on our pipes with stock TensorPipe.",
    "broadcast": "Compare MessageQueue with vLLM's queue and with Gloo.",
    "allreduce": "Compare all_reduce with DeepSpeed, Open MPI and Gloo.",
    "training": "Compare DDP steps, send and all_reduce with Gloo, through torch.distributed.",
    "store": "Compare the store with PyTorch's TCPStore.",
    "sparse": "Compare latency and CPU use when messages are milliseconds apart.",
    "group": "Compare the CPU time of forming a group with Gloo's.",
    "dataloader": "Compare a DataLoader's CPU time over memfd with that over /dev/shm.",
}


@click.group(subcommand_metavar="NAME [OPTIONS]")
def bench() -> None:
    """Compare this project's speed with that of other libraries."""


def _add_benchmark(name: str, description: str) -> None:
    @bench.command(name, help=description)
    @click.option(
        "--rounds",
        type=click.IntRange(min=1),
        default=7,
        show_default=True,
        help="How many times to measure each case. The median is reported.",
    )
    @click.option(
        "--seconds",
        type=click.FloatRange(min=0),
        default=0.4,
        show_default=True,
        help="The length of each measurement, in seconds.",
    )
    @click.option(
        "--only",
        metavar="PATTERN",
        default="",
        help="Run only the cases whose names contain this shell pattern.",
    )
    @plot_option.option
    @options.as_json
    def command(**given: Any) -> int:
        return _measure(name, **given)


def _measure(
    name: str, rounds: int, seconds: float, only: str, picture: Path | None, as_json: bool
) -> int:
    from rich.console import Console

    from shmharness.bench import summary
    from shmharness.host import build

    build.refuse_if_stale()
    benchmark = importlib.import_module(f"shmharness.bench.{name}")
    cases = [case for case in benchmark.CASES if fnmatch.fnmatch(case.name, f"*{only}*")]
    if not cases:
        names = "; ".join(case.name for case in benchmark.CASES)
        raise click.UsageError(f"no case matches {only!r}; the cases are: {names}")
    with Console(stderr=True).status("") as status:
        result = benchmark.run(cases, rounds, seconds, status.update)
    results = summary.summarise(name, result)
    if as_json:
        click.echo(json.dumps(results, indent=2))
    else:
        summary.show(results, Console())
    if picture:
        from shmharness.bench import plot

        plot.ratios(results, picture)
    return 0


for _name, _description in _COMPARISONS.items():
    _add_benchmark(_name, _description)
bench.add_command(bench_inference.inference)
