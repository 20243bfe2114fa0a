"""Open MPI as a peer."""

import importlib.util
import shutil

INSTALL = "apt-get install openmpi-bin, and pip install mpi4py"
_ON_SHARED_MEMORY = "--mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"


def is_installed() -> bool:
    return bool(shutil.which("mpirun") and importlib.util.find_spec("mpi4py"))


def launcher(ranks: int) -> list[str]:
    return f"mpirun --allow-run-as-root --oversubscribe {_ON_SHARED_MEMORY} -n {ranks}".split()
