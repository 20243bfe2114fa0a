"""One of the two workers of an RPC measurement. Rank 0 calls, and rank 1 answers."""

import statistics
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed.rpc

from shmharness.bench.cases import OURS, Case
from shmharness.bench.ranks import Rank
from shmtransport.pytorch.rpc import backend_options

rpc: Any = torch.distributed.rpc
_CALLEE = "callee"
_LEAST_BATCHES = 4  # the first one warms up, and is not counted


def _echo(value: object) -> object:
    return value


def _time_calls(case: Case, seconds: float) -> float:
    sent = torch.rand(case.message_bytes // 4) if case.message_bytes else None
    batches: list[float] = []
    while len(batches) < _LEAST_BATCHES or sum(batches[1:]) < seconds:
        started = time.perf_counter()
        for _ in range(case.batch):
            answer = rpc.rpc_sync(_CALLEE, _echo, (sent,))
        batches.append(time.perf_counter() - started)
    if sent is not None and not torch.equal(sent, answer):
        raise SystemExit("what came back is not what was sent")
    return statistics.median(batches[1:]) / case.batch


def _idle_percent(seconds: float) -> float:
    before, started = time.process_time(), time.perf_counter()
    time.sleep(seconds)
    return 100 * (time.process_time() - before) / (time.perf_counter() - started)


def main(me: Rank, contender: str, cases: Sequence[Case], seconds: float) -> list[float]:
    warnings.simplefilter("ignore")  # torch warns of its own use of Gloo
    rank, meeting = me.rank, me.meeting
    if contender == OURS:
        options = backend_options(["shm-memfd"], init_method=meeting)
    else:
        transport, channel = contender.split(" + ")
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=meeting, _transports=[transport], _channels=[channel]
        )
    name = _CALLEE if rank else "caller"
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)
    figures = []
    if rank == 0:
        figures = [_time_calls(case, seconds) for case in cases]
        figures.append(rpc.rpc_sync(_CALLEE, _idle_percent, (max(seconds, 0.1),), timeout=0))
    rpc.shutdown()
    return figures
