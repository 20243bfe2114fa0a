"""`shmharness matrix`."""

from pathlib import Path
from typing import Any

import click

from shmharness.cli.common.matrix_options import matrix_options, run_matrix


@click.command()
@click.argument("name", metavar="[NAME or FILE]", default="default")
@matrix_options
def matrix(name: str, **options: Any) -> int:
    """Run tests and faults over a matrix of container settings.

    Each combination of settings is a cell, and runs in containers of its own. Give a matrix file,
    or the name of a bundled matrix: default (if you give none), grid, faults, peers, cure,
    kubernetes, slow or slow-stock.
    """
    from shmharness.host.matrix.loader import load

    needs_no_docker = name == "default" and not options["choice"].engine
    return run_matrix(load(name), Path(name).stem, needs_no_docker=needs_no_docker, **options)
