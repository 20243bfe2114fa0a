from pathlib import Path

import click

from shmharness.cli import options


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.argument("cell_id", metavar="CELL")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for the new results. By default: DIR/replays/CELL.",
)
@options.engine
@options.image
@options.repeat
@options.as_json
def replay(
    folder: Path,
    cell_id: str,
    out: Path | None,
    engine: str | None,
    image: str | None,
    repeat: int,
    as_json: bool,
) -> int:
    """Run a cell of an earlier run again.

    It gets the same seed and image.
    """
    from shmharness import results
    from shmharness.cli.execute import execute
    from shmharness.matrix import no_such_cell, recheck

    earlier = results.read(folder)
    cells = {cell.id: cell for cell in earlier.cells}
    if cell_id not in cells:
        raise no_such_cell(cell_id, list(cells))
    if out and out.resolve() == folder.resolve():
        raise click.UsageError("--out would overwrite the run that is being replayed")
    cell = cells[cell_id]
    return execute(
        [recheck(cell.spec, cell.id, f"{folder / results.FILE_NAME}, cell {cell.id!r}")],
        [cell.worst.seed] * repeat,
        matrix=earlier.matrix,
        engine_name=engine or (None if cell.verdict == "not-run" else earlier.engine),
        image=image or (None if engine == "namespaces" else cell.worst.image),
        out=out or folder / "replays" / cell_id,
        as_json=as_json,
    )
