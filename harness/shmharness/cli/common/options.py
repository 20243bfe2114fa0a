"""Options that several subcommands share."""

import functools
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from shmharness.util.errors import BUILD_FAILED


def parse_shard(text: str) -> tuple[int, int]:
    """Parse "I/N" into the shard's number and the count of shards, or raise ValueError."""
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"write it as I/N, with I from 1 to N; not {text!r}")
    return int(match[1]), int(match[2])


def _not_empty(text: str) -> str:
    if not text.strip():  # as from a variable that is not set
        raise ValueError("it is empty")
    return text


def split_commas(texts: tuple[str, ...]) -> list[str]:
    """Return the values of an option that may be repeated, and may list several each time."""
    return [value.strip() for text in texts for value in text.split(",")]


def _engine_name(name: str) -> str:
    from shmharness.host.engines.registry import find_engines  # only here, so --help stays quick

    if name not in (names := find_engines()):
        raise ValueError(f"{name!r} is not one of {', '.join(map(repr, names))}")
    return name


def _platform(name: str) -> str:
    from shmharness.diagnose.platforms import PLATFORMS

    if name not in PLATFORMS:
        raise ValueError(f"{name!r} is not one of {', '.join(PLATFORMS)}")
    return name


def _rebuild(_context: click.Context, _option: click.Parameter, is_asked: bool) -> None:
    if not is_asked:
        return
    from shmharness.host import build

    if build.changed_source():
        click.echo("The sources have changed. Rebuilding.", err=True)
        if subprocess.call(build.rebuild_command(), stdin=subprocess.DEVNULL, stdout=sys.stderr):
            sys.exit(BUILD_FAILED)


rebuild = click.option(
    "--rebuild",
    is_flag=True,
    is_eager=True,  # other options load the core
    expose_value=False,
    callback=_rebuild,
    help="In a clone, rebuild the C core first if it is stale. Exit with 125 if that fails.",
)
as_json = click.option(
    "--json", "as_json", is_flag=True, help="Print only JSON on standard output."
)
engine = click.option(
    "--engine",
    metavar="ENGINE",
    type=_engine_name,
    help="Run cells on this engine, and never fall back to another: docker, namespaces or "
    "kubernetes. By default: docker, or namespaces on a machine that has no Docker.",
)
image = click.option(
    "--image",
    metavar="IMAGE",
    type=_not_empty,
    help="Run cells with this image's Python instead of this machine's. "
    "A remote engine or a cluster needs this. Build the image from docker/Dockerfile.",
)
context = click.option(
    "--context",
    metavar="NAME",
    type=_not_empty,
    help="The kubeconfig's context. By default, the current one.",
)
platform = click.option(
    "--platform",
    metavar="NAME",
    type=_platform,
    help="Write the fix for this platform, such as compose, kubernetes, ecs or sagemaker. "
    "By default: the one that the evidence shows.",
)
shard = click.option(
    "--shard",
    metavar="I/N",
    default="1/1",
    type=parse_shard,
    help="Split the cells into N shards, and run only shard I.",
)
repeat = click.option(
    "--repeat",
    type=click.IntRange(1, 10_000),
    default=1,
    metavar="N",
    help="Run each cell N times, and report its failure rate.",
)
tests = click.option(
    "-k",
    "tests",
    metavar="EXPRESSION",
    type=_not_empty,
    help="Run only the tests that match, as in pytest. Cells with no such test are left out.",
)
examples = click.option(
    "--examples",
    type=click.IntRange(1, 100_000),
    metavar="N",
    help="Try N examples in each property-based test, instead of the cell's own number.",
)
live = click.option(
    "--live", is_flag=True, help="Print the cells' logs as they are written, after each cell's id."
)
out = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="shmharness-results",
    show_default=True,
    help="The directory for results, reports and logs.",
)


_KUBERNETES = {
    "context": context,
    "namespace": click.option(
        "--namespace",
        metavar="NAME",
        type=_not_empty,
        help="Create the Jobs in this Kubernetes namespace. By default: the context's.",
    ),
    "pod_template": click.option(
        "--pod-template",
        metavar="FILE",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="Give every pod the settings in this manifest, such as a nodeSelector.",
    ),
    "start_timeout": click.option(
        "--start-timeout",
        metavar="SECONDS",
        type=click.IntRange(1, 86_400),
        help="How long a pod may wait for a node, a quota and its image. By default: 600.",
    ),
}


def engine_choice(function: Callable[..., int]) -> Callable[..., int]:
    """Add the options for Kubernetes. They, `engine` and `image` arrive together, as `choice`."""

    @functools.wraps(function)
    def with_choice(engine: str | None, image: str | None = None, **others: Any) -> int:
        from shmharness.host.engines.base import EngineOptions

        given = {name: value for name in _KUBERNETES if (value := others.pop(name))}
        if given and engine != "kubernetes":
            flag = next(iter(given)).replace("_", "-")
            raise click.UsageError(f"--{flag} needs --engine kubernetes")
        return function(choice=EngineOptions(engine, image, **given), **others)

    decorators = reversed(_KUBERNETES.values())
    return functools.reduce(lambda inner, option: option(inner), decorators, with_choice)


def fail_on(default: str) -> Callable[[Callable[..., int]], Callable[..., int]]:
    """Return the `--fail-on` option, whose default differs between the subcommands."""
    return click.option(
        "--fail-on",
        type=click.Choice(["certain", "likely", "possible"]),
        default=default,
        show_default=True,
        help="Exit with 1 for a finding of this confidence or higher. All findings are printed.",
    )
