"""The pipe beside mpi4py, iceoryx2 and unix sockets."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

import shmtransport
from shmharness.bench.cases import ICEORYX, MPI, OURS, PIPE_CASES, Case
from shmharness.bench.measured import Figures, Measured, in_turn
from shmharness.errors import CannotRunError

CASES = PIPE_CASES

MPIRUN = (
    "mpirun --allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,vader "
    "--mca oob_tcp_if_include lo -n"
)
_MEASUREMENT_TIMEOUT = 60
_IDLE_TARGET_PERCENT = 1.0


def _missing_peers() -> dict[str, str]:
    """The peers that are not installed, each with the way to get it."""
    missing = {}
    if not (shutil.which("mpirun") and importlib.util.find_spec("mpi4py")):
        missing[MPI] = "apt-get install openmpi-bin, and pip install mpi4py"
    if not importlib.util.find_spec("iceoryx2"):
        missing[ICEORYX] = "pip install iceoryx2"
    return missing


def run(
    cases: Sequence[Case], rounds: int, seconds: float, on_progress: Callable[[str], None]
) -> Figures:
    missing = _missing_peers()
    results = [
        Measured(case, {name: [] for name in case.contenders if name not in missing})
        for case in cases
    ]
    for number in range(rounds):
        for result in results:
            for name in in_turn(list(result.seconds), number):
                on_progress(f"round {number + 1} of {rounds}: {result.case.name}, {name}")
                result.seconds[name].append(_measure(name, result.case, seconds))
    idle = {OURS: _idle_percent(max(1.0, 10 * seconds))}
    return Figures(results, idle, _IDLE_TARGET_PERCENT, missing)


def _measure(contender: str, case: Case, seconds: float) -> float:
    with tempfile.TemporaryDirectory(prefix="bench") as folder, contextlib.ExitStack() as running:
        rank = [
            sys.executable,
            "-m",
            "shmharness.bench.rank",
            contender,
            case.name,
            folder,
            str(seconds),
        ]
        if contender == MPI:
            commands = [[*MPIRUN.split(), str(case.ranks), *rank]]
        else:
            commands = [[*rank, str(number)] for number in range(case.ranks)]
        processes = []
        for command in commands:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
            processes.append(running.enter_context(process))
            running.callback(process.terminate)
        with contextlib.suppress(subprocess.TimeoutExpired):
            output = processes[0].communicate(timeout=_MEASUREMENT_TIMEOUT + seconds)[0]
            if not any(process.wait(_MEASUREMENT_TIMEOUT) for process in processes):
                return float(output.split()[-1])
        raise CannotRunError(f"{contender} did not finish the case {case.name!r}")


def _idle_percent(seconds: float) -> float:
    """The share of one CPU that this process takes while it waits in `recv`."""
    address = f"unix://@shmharness-idle-{os.urandom(8).hex()}"
    with (
        shmtransport.listen(address, transports=["shm-memfd"]) as listener,
        shmtransport.connect(address),
        listener.accept() as receiver,
    ):
        before = time.process_time()
        with contextlib.suppress(TimeoutError):
            receiver.recv(timeout=seconds)
        return 100 * (time.process_time() - before) / seconds
