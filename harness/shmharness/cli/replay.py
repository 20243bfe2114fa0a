"""`shmharness replay`."""

import contextlib
import dataclasses
import resource
from pathlib import Path
from typing import TYPE_CHECKING

import click

from shmharness.cli.common import options

if TYPE_CHECKING:
    from shmharness.host.engines.base import EngineOptions


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.argument("cell_id", metavar="CELL")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The directory for the new results. By default: DIR/replays/CELL.",
)
@options.engine
@options.image
@options.engine_choice
@options.tests
@options.examples
@options.repeat
@click.option(
    "--shell",
    is_flag=True,
    help="Open a shell in the cell's containers instead, and exit with its status.",
)
@click.option(
    "--core",
    "keep_cores",
    is_flag=True,
    help="Keep the core files of processes that crash, beside the logs. They are not masked.",
)
@options.live
@options.rebuild
@options.as_json
def replay(
    directory: Path,
    cell_id: str,
    out: Path | None,
    choice: "EngineOptions",
    tests: str | None,
    examples: int | None,
    repeat: int,
    shell: bool,
    keep_cores: bool,
    live: bool,
    as_json: bool,
) -> int:
    """Run one cell of an earlier run again.

    DIR is the --out of that run, and CELL is an id from its reports. The cell gets the same seed
    and image. The values of its environment variables are not stored, so they come from your
    environment.
    """
    from shmharness.cli.common.execute import execute, open_shell
    from shmharness.host.matrix.loader import no_such_cell, override_suites, revalidate
    from shmharness.host.results import results_json
    from shmharness.host.results.masking import unmask_cell
    from shmharness.util.errors import CannotRunError
    from shmharness.util.text import as_text, shell_line

    if shell and (out or repeat > 1 or live or as_json):
        raise click.UsageError("--shell has no results, so no --out, --repeat, --live or --json")
    earlier = results_json.read(directory)
    cells = {cell.id: cell for cell in earlier.cells}
    if cell_id not in cells:
        raise no_such_cell(cell_id, list(cells))
    if out and out.resolve() == directory.resolve():
        raise click.UsageError("--out would overwrite the run that is being replayed")
    cell = cells[cell_id]
    spec = revalidate(cell.spec, cell.id, f"{directory / results_json.FILE_NAME}, cell {cell.id!r}")
    if missing := [name for name in spec.pass_env if name not in spec.variables()]:
        names = ", ".join(missing)
        raise CannotRunError(f"results record only the names of variables, so set these: {names}")
    if spec.pass_env:
        click.echo(as_text(f"From your environment: {', '.join(spec.pass_env)}"), err=True)
    (spec,) = override_suites([unmask_cell(spec)], tests, examples)
    if not choice.engine and (cell.worst.replay_options or earlier.engine == "kubernetes"):
        flags = shell_line(cell.worst.replay_options)  # a file must never choose a cluster
        raise CannotRunError(f"that cell ran on a cluster, so name the engine, as in: {flags}")
    is_local = choice.engine == "namespaces" or (spec.image and choice.engine != "kubernetes")
    choice = dataclasses.replace(
        choice,
        image=choice.image or (None if is_local else cell.worst.image),
        engine=choice.engine or (None if cell.verdict == "not-run" else earlier.engine),
    )
    if keep_cores:  # a private daemon and the namespaces engine pass this hard limit on
        with contextlib.suppress(ValueError):  # only root may raise it
            resource.setrlimit(resource.RLIMIT_CORE, (0, resource.RLIM_INFINITY))
    if shell:
        seed = cell.worst.seed
        return open_shell(spec, seed, choice=choice, keep_cores=keep_cores)
    return execute(
        [spec],
        [cell.worst.seed] * repeat,
        matrix=earlier.matrix,
        choice=choice,
        out=out or directory / "replays" / cell_id,
        as_json=as_json,
        live=live,
        keep_cores=keep_cores,
    )
