"""torch RPC on our plugin, beside each choice of stock transport and channel."""

import contextlib
import importlib.util
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable, Sequence

import shmtransport
from shmharness.bench.cases import OURS, RPC_CASES, RPC_CONTENDERS, Case
from shmharness.bench.measured import Figures, Measured, in_turn
from shmharness.errors import CannotRunError

CASES = RPC_CASES
_IDLE_TARGET_PERCENT = 2.0
_MEASUREMENT_TIMEOUT = 120


def run(
    cases: Sequence[Case], rounds: int, seconds: float, on_progress: Callable[[str], None]
) -> Figures:
    _prepare()
    taken: dict[str, list[list[float]]] = {name: [] for name in RPC_CONTENDERS}
    missing = {}
    for number in range(rounds):
        for name in in_turn(list(taken), number):
            on_progress(f"round {number + 1} of {rounds}: {name}")
            if figures := _measure(name, cases, seconds):
                taken[name].append(figures)
            elif name == OURS:
                raise CannotRunError(f"{name} did not finish")
            else:
                del taken[name]
                missing[name] = "its workers failed; in a container, cma may need SYS_PTRACE"
    measured = [
        Measured(case, {name: [each[index] for each in taken[name]] for name in taken})
        for index, case in enumerate(cases)
    ]
    idle = {name: statistics.median(each[-1] for each in taken[name]) for name in taken}
    return Figures(measured, idle, _IDLE_TARGET_PERCENT, missing)


def _prepare() -> None:
    if not importlib.util.find_spec("torch"):
        raise CannotRunError("this benchmark needs the extra: pip install 'shmtransport[torch]'")
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    from shmtransport.pytorch.rpc import backend_options

    try:
        backend_options()
    except shmtransport.TransportError as error:
        raise CannotRunError(str(error)) from None


def _measure(contender: str, cases: Sequence[Case], seconds: float) -> list[float] | None:
    """Return the seconds for a call in each case, and then the callee's idle percentage."""
    from shmharness.bench import rpc_rank

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([rpc_rank.__name__])
    reader, writer = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="bench") as folder, contextlib.ExitStack() as running:
        with writer:
            for rank in range(2):
                arguments = (contender, rank, folder, cases, seconds, None if rank else writer)
                process = context.Process(target=rpc_rank.main, args=arguments)
                process.start()
                running.callback(process.join)
                running.callback(process.kill)
        with reader, contextlib.suppress(EOFError):
            if reader.poll(_MEASUREMENT_TIMEOUT + 2 * len(cases) * seconds):
                figures: list[float] = reader.recv()
                return figures
    return None
