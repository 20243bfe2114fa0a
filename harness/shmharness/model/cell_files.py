"""Sends a cell's files to a host that cannot see its directory.

    python -m shmharness.model.cell_files PATTERN [NOTE]

It creates the note of `monitor_files`, if one is given, and prints the files that match as a tar
archive. That is compressed, so the host notices if it is cut short.
"""

import contextlib
import gzip
import sys
import tarfile
from pathlib import Path

from shmharness.model import monitor_files
from shmharness.model.job import DIRECTORY, OUT
from shmharness.util.polling import wait_until

NOTES, EVERYTHING = "*.note", "*"


def main(pattern: str, note: str | None = None) -> None:
    """Create the note, and print the files. Everything includes what a command has kept."""
    directory = Path(DIRECTORY)
    if note:
        (directory / note).touch()
    if note == monitor_files.STOP:
        wait_until((directory / monitor_files.USAGE).exists)
    kept = (directory / OUT).rglob("*") if pattern == EVERYTHING else ()
    with (
        gzip.GzipFile(fileobj=sys.stdout.buffer, mode="wb", compresslevel=1) as compressed,
        tarfile.open(fileobj=compressed, mode="w|", dereference=True) as tar,
    ):
        for path in [*directory.glob(pattern), *kept]:
            if path.is_file() and not path.is_symlink():
                with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                    name = str(path.relative_to(directory))
                    tar.addfile(tar.gettarinfo(arcname=name, fileobj=file), file)


if __name__ == "__main__":
    main(*sys.argv[1:])
