"""`shmharness conform`."""

from typing import Any

import click

from shmharness.cli.common.matrix_options import matrix_options, run_matrix
from shmharness.cli.common.options import split_commas


@click.command()
@click.argument("adapter")
@click.option(
    "--shm-size",
    metavar="A,B",
    multiple=True,
    default=["256m,64m,1m,64k"],
    show_default=True,
    help="Run the suite with each of these sizes of /dev/shm, and the faults with the largest.",
)
@click.option(
    "--ipc",
    metavar="X,Y",
    multiple=True,
    default=["private,none"],
    show_default=True,
    help="Run the suite in each of these IPC modes: private, shareable, host, none or container.",
)
@matrix_options
def conform(adapter: str, shm_size: tuple[str, ...], ipc: tuple[str, ...], **options: Any) -> int:
    """Test your own transport with the conformance suite and the faults.

    ADAPTER describes the transport. It is a Python file, the name of an installed module, or one of
    the bundled adapters: unix_socket, teaching_ring, shmtransport, shmtransport_aio or
    shmtransport_views. The reports list what does not apply to the transport, which counts neither
    as passed nor as failed.
    """
    from shmharness.host.matrix.conform import conform_cells
    from shmharness.model.adapters import CONFORM

    in_pods = options["choice"].engine == "kubernetes"
    cells = conform_cells(adapter, split_commas(shm_size), split_commas(ipc), in_pods=in_pods)
    return run_matrix(cells, CONFORM, needs_no_docker=True, **options)
