"""The files of an adapter that is given by its path, which an engine has to give to the cell."""

import contextlib
import io
import modulefinder
import tarfile
from pathlib import Path

from shmharness.model import adapters
from shmharness.model.cell import Cell


def find(cell: Cell) -> list[Path]:
    """Return the adapter's file, and the modules beside it that it imports, if it is a file."""
    if not adapters.is_file(cell.adapter):
        return []
    path = Path(cell.adapter)
    finder = modulefinder.ModuleFinder([str(path.parent)])
    with contextlib.suppress(SyntaxError, ValueError, OSError):  # the cell reports the error
        finder.run_script(str(path))
    files = [getattr(module, "__file__", None) for module in finder.modules.values()]
    return sorted({path, *map(Path, filter(None, files))})


def relative_path(cell: Cell, path: Path) -> Path:
    """Return where one of those files goes, within the cell's copy of them."""
    return path.relative_to(Path(cell.adapter).parent)


def archive(cell: Cell) -> bytes:
    """Return those files as a tar archive, to unpack in the cell's directory."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for path in find(cell):
            name = adapters.COPY_DIRECTORY / relative_path(cell, path)
            entry, data = tarfile.TarInfo(str(name)), path.read_bytes()
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return content.getvalue()
