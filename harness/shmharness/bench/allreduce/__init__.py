"""Compares our all_reduce with those of DeepSpeed, Open MPI and Gloo, in the same processes.

`cases` lists what is measured, `rank` measures it, and `deepspeed` builds DeepSpeed's operation.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import shmtransport
from shmharness.bench import ranks, timing
from shmharness.bench.allreduce import deepspeed
from shmharness.bench.allreduce.cases import CASES, DEEPSPEED, DEEPSPEED_FP32, MPI, AllReduceCase
from shmharness.bench.results import OURS, BenchmarkResult, Progress, Sample, measure_rounds
from shmharness.util.errors import CannotRunError

__all__ = ["CASES", "run"]


def run(
    cases: Sequence[AllReduceCase], rounds: int, seconds: float, on_progress: Progress
) -> BenchmarkResult:
    """Measure the cases, and return the times of every contender that could run."""
    ranks.prepare_torch()
    from shmharness.bench.allreduce import rank

    missing, library = _find_libraries(cases, on_progress)
    usable = len(os.sched_getaffinity(0))
    missing |= {case.name: f"it needs {case.cpus} CPUs" for case in cases if case.cpus > usable}
    cases = [case for case in cases if case.name not in missing]

    def run_round(number: int, report: Progress) -> Iterator[Sample]:
        for size, cpus in dict.fromkeys((case.ranks, case.cpus) for case in cases):
            report(f"{size} ranks on {cpus} CPUs")
            turns = [
                (case, name)
                for case in cases
                if (case.ranks, case.cpus) == (size, cpus)
                for name in timing.alternate(_contenders(case, missing), number)
            ]
            job = rank.RankJob([(case.name, name) for case, name in turns], seconds, library)
            timeout = ranks.TIMEOUT + 3 * seconds * len(turns)
            if any(name == MPI for _, name in turns):
                figures = _launch_with_mpi(size, cpus, timeout, json.dumps(job))
            else:
                figures = ranks.launch(size, timeout, rank.main, job)
            if not figures:
                raise CannotRunError(f"the job of {size} ranks did not finish")
            yield from ((*turn, figure) for turn, figure in zip(turns, figures, strict=True))

    results = measure_rounds(cases, rounds, on_progress, run_round)
    idle = {OURS: _idle_percent(timing.idle_seconds(seconds))}
    return BenchmarkResult(results, idle, missing)


def _idle_percent(seconds: float) -> float:
    """Return the CPU use of a rank that waits for another, which never makes the call."""
    from torch._C._distributed_c10d import HashStore

    store = HashStore()
    with ThreadPoolExecutor(1) as pool:
        absent = pool.submit(shmtransport.Group, store, 1, 2)
        with shmtransport.Group(store, 0, 2) as group, absent.result():
            group.timeout = seconds
            return timing.idle_percent(lambda _: group.all_reduce(bytearray(1)), seconds)


def _find_libraries(
    cases: Sequence[AllReduceCase], on_progress: Progress
) -> tuple[dict[str, str], str]:
    """Return the libraries that cannot run, with the remedies, and the path of DeepSpeed's."""
    missing, library = {}, ""
    if not ranks.has_mpi() and any(MPI in case.contenders for case in cases):
        missing[MPI] = ranks.INSTALL_MPI
    if with_deepspeed := [case for case in cases if DEEPSPEED in case.contenders]:
        try:
            library = str(deepspeed.build(max(c.ranks for c in with_deepspeed), on_progress))
        except CannotRunError as error:
            missing[DEEPSPEED] = str(error)
    if (
        any(case.dtype == "bfloat16" for case in with_deepspeed)
        and not deepspeed.supports_bfloat16()
    ):
        missing[f"{DEEPSPEED} in bfloat16"] = "its kernel needs a processor with AVX-512"
    return missing, library


def _contenders(case: AllReduceCase, missing: dict[str, str]) -> list[str]:
    absent = set(missing)
    if DEEPSPEED in missing:
        absent.add(DEEPSPEED_FP32)
    else:
        absent.add(DEEPSPEED if f"{DEEPSPEED} in {case.dtype}" in missing else DEEPSPEED_FP32)
    return [name for name in case.contenders if name not in absent]


def _launch_with_mpi(size: int, cpus: int, timeout: float, job: str) -> list[float] | None:
    # Binding would put all of Gloo's threads on one CPU. Open MPI yields only if it is told to.
    options = ["--bind-to", "none", "--mca", "mpi_yield_when_idle", str(int(size > cpus))]
    with tempfile.TemporaryDirectory(prefix="bench") as directory:
        program = [sys.executable, "-m", f"{__name__}.rank", directory, job]
        command = [*ranks.mpirun(size), *options, *program]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr) as process:
            try:
                if process.wait(timeout):
                    return None
            except subprocess.TimeoutExpired:
                return None
            finally:
                process.terminate()
        return list(json.loads(Path(directory, "figures").read_text()))
