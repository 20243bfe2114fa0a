"""Compares the pipe with mpi4py, iceoryx2 and a unix socket.

`cases` lists what is measured, `contenders` connects each library, and `rank` measures it.
"""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence

import shmtransport
from shmharness.bench import ranks, timing
from shmharness.bench.pipe.cases import CASES, ICEORYX, MPI
from shmharness.bench.results import OURS, BenchmarkResult, Case, Progress, Sample, measure_rounds
from shmharness.util.errors import CannotRunError

__all__ = ["CASES", "run"]

_RANK = (sys.executable, "-m", f"{__name__}.rank")
_MEASUREMENT_TIMEOUT = 60


def _missing_libraries() -> dict[str, str]:
    """Return the libraries that are not installed, each with the way to install it."""
    missing = {}
    if not ranks.has_mpi():
        missing[MPI] = ranks.INSTALL_MPI
    if not importlib.util.find_spec("iceoryx2"):
        missing[ICEORYX] = "pip install iceoryx2"
    return missing


def run(
    cases: Sequence[Case], rounds: int, seconds: float, on_progress: Progress
) -> BenchmarkResult:
    """Measure the cases, and return the times of every contender that could run."""
    missing = _missing_libraries()

    def run_round(number: int, report: Progress) -> Iterator[Sample]:
        for case in cases:
            for name in timing.alternate([n for n in case.contenders if n not in missing], number):
                report(f"{case.name}, {name}")
                yield case, name, _measure(name, case, seconds)

    results = measure_rounds(cases, rounds, on_progress, run_round)
    idle = {OURS: _idle_percent(timing.idle_seconds(seconds))}
    return BenchmarkResult(results, idle, missing)


def _measure(contender: str, case: Case, seconds: float) -> float:
    with (
        tempfile.TemporaryDirectory(prefix="bench") as directory,
        contextlib.ExitStack() as running,
    ):
        rank = [*_RANK, contender, case.name, directory, str(seconds)]
        if contender == MPI:
            commands = [[*ranks.mpirun(case.ranks), *rank]]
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
    address = f"unix://@shmharness-idle-{os.urandom(8).hex()}"
    with (
        shmtransport.listen(address, transports=["shm-memfd"]) as listener,
        shmtransport.connect(address),
        listener.accept() as receiver,
    ):
        return timing.idle_percent(receiver.recv, seconds)
