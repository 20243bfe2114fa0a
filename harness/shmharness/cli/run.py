"""`shmharness run`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shmharness.cli.common import options
from shmharness.cli.common.command_options import CONTEXT, command_options

if TYPE_CHECKING:
    from shmharness.host.engines.base import EngineOptions


def _axis(
    flag: str, metavar: str, description: str
) -> Callable[[Callable[..., int]], Callable[..., int]]:
    return click.option(
        flag, metavar=metavar, multiple=True, help=f"{description}, separated by commas."
    )


def _parse_fault(text: str) -> dict[str, Any]:
    name, _, seconds = text.partition("@")
    try:
        return {"fault": name, "fault_at": float(seconds.removesuffix("s") or 0)}
    except ValueError:
        raise ValueError(f"write it as shm-fill@5 or kill-worker@2.5, not {text!r}") from None


@click.command(context_settings=CONTEXT)
@_axis("--shm-size", "A,B", "The sizes of /dev/shm to try")
@_axis("--ipc", "X,Y", "The IPC modes to try (private, shareable, host, none or container)")
@_axis("--memory", "A,B", "The memory limits to try")
@click.option(
    "--matrix",
    "file",
    metavar="FILE",
    help="Take the container settings and faults from this matrix file.",
)
@click.option(
    "--fault",
    "faults",
    metavar="NAME@SECONDS",
    type=_parse_fault,
    multiple=True,
    help="Inject this fault after that many seconds: shm-fill, shm-wipe, kill-worker, stop, "
    "signals, container-pause, backlog or none. "
    "May be repeated, and each fault gets its own cells.",
)
@click.option(
    "--fault-after",
    metavar="TEXT",
    help="Count the seconds of --fault from when the command prints this text.",
)
@click.option(
    "--expect-error",
    metavar="REGEX",
    help="After kill-worker, require the command to fail with output that matches this.",
)
@click.option(
    "--max-peak",
    metavar="PERCENT",
    help="Fail a cell that uses more than this share of its /dev/shm, as in 80%.",
)
@options.shard
@options.repeat
@options.live
@click.option(
    "--watcher-image",
    metavar="IMAGE",
    help="On Kubernetes, watch the command from this image, if its own lacks shmharness.",
)
@command_options
@options.engine_choice
def run(
    settings: dict[str, Any],
    file: str | None,
    faults: tuple[dict[str, Any], ...],
    fault_after: str | None,
    expect_error: str | None,
    max_peak: str | None,
    shard: tuple[int, int],
    repeat: int,
    live: bool,
    out: Path,
    choice: "EngineOptions",
    watcher_image: str | None,
    as_json: bool,
    **lists: tuple[str, ...],
) -> int:
    """Run your own command under different container settings.

    The command runs once for each combination of --shm-size, --ipc, --memory and --fault. With
    --image, COMMAND defaults to the image's own.
    """
    from shmharness.cli.common.execute import execute
    from shmharness.host.matrix import loader

    axes = {
        key: options.split_commas(lists[key]) for key in ("shm_size", "ipc", "memory") if lists[key]
    }
    if watcher_image and choice.engine != "kubernetes":
        raise click.UsageError("--watcher-image needs --engine kubernetes")
    if choice.engine == "kubernetes" and "image" not in settings:
        raise click.UsageError("--engine kubernetes needs the --image that has your command")
    if fault_after and not faults:
        raise click.UsageError("--fault-after needs a --fault")
    if file and (axes or faults):
        raise click.UsageError("with --matrix, put the sizes, modes and faults in that file")
    limits = {"expect_error": expect_error, "max_peak": max_peak}
    settings |= {key: value for key, value in limits.items() if value is not None}
    if file:
        cells = loader.load(file, settings)
    else:
        trigger = {"fault_after": fault_after} if fault_after else {}
        groups = [
            {"name": f"{fault['fault']}-at-{fault['fault_at']:g}s", **fault, **trigger}
            for fault in faults
            if fault["fault"] != "none"
        ]
        if len(groups) < len(faults) or not faults:
            groups.insert(0, {"name": "run"})
        cells = loader.expand_groups([group | {"axes": axes} for group in groups], "run", settings)
    return execute(
        loader.select(cells, (), shard),
        range(1, repeat + 1),
        matrix=Path(file).stem if file else "run",
        choice=dataclasses.replace(choice, image=watcher_image),
        out=out,
        as_json=as_json,
        live=live,
        shard=shard,
    )
