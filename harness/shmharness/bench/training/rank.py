"""One of the two ranks of the training benchmark. The contenders take turns, a batch at a time."""

import copy
import math
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.futures import Future

import shmtransport
from shmharness.bench.ranks import Rank
from shmharness.bench.results import GLOO, OURS, Case
from shmharness.bench.timing import alternate
from shmharness.bench.training import cases

dist: Any = torch.distributed
c10d: Any = torch._C._distributed_c10d
Operation = Callable[[], float]  # does the work once, checks it, and returns the seconds it took

_LAYERS = 4
_SAMPLES = {cases.DDP_SMALL: 32, cases.DDP_LARGE: 64}


def _check(is_right: bool, case: Case, name: str) -> None:
    if not is_right:
        raise SystemExit(f"{name} gave a wrong result in the case {case.name!r}")


def _group_without_sums() -> Any:
    """Return one of our groups, whose `allreduce` waits for the other rank but moves no data."""
    group = dist.new_group()

    def allreduce(inputs: list[torch.Tensor], _: object) -> Any:
        group._group.barrier()
        (future := Future[Any]()).set_result(inputs)
        return c10d._create_work_from_future(future)

    group.allreduce = allreduce
    return group


def _ddp_step(me: Rank, case: Case, name: str, group: Any) -> Operation:
    torch.manual_seed(0)
    width = math.isqrt(case.message_bytes // 4)
    network = nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(_LAYERS))
    )
    inputs = torch.rand(me.size, _SAMPLES[case], width)
    reference = copy.deepcopy(network)
    seen = inputs if name in (OURS, GLOO) else inputs[me.rank, None]
    (reference(seen).sum() / len(seen)).backward()
    # One row of each gradient is compared, since reading them all would change what is cached.
    expected = [(each.grad[0].clone()) for each in reference.parameters() if each.grad is not None]
    if name == cases.NO_SUM:
        group = _group_without_sums()
        expected = [each / me.size for each in expected]  # DDP divides before it sums
    model = nn.parallel.DistributedDataParallel(network, process_group=group)
    if name == cases.NOOP:
        model.register_comm_hook(None, noop_hook)
    mine = inputs[me.rank]

    def step() -> float:
        started = time.perf_counter()
        model.zero_grad()
        model(mine).sum().backward()
        seconds = time.perf_counter() - started
        found: list[Any] = [each.grad for each in network.parameters()]
        pairs = zip(found, expected, strict=True)
        _check(all(torch.allclose(a[0], b, rtol=1e-3, atol=1e-3) for a, b in pairs), case, name)
        return seconds

    return step


def _transfer(me: Rank, case: Case, name: str, group: Any) -> Operation:
    """Return half of a round trip, in which each receive is waiting before its message comes."""
    other = 1 - me.rank
    sent, received = torch.zeros(2, case.message_bytes // 4)
    samples = slice(None, None, 1021)  # one item in every page
    send = partial(dist.send, sent, other, group)
    receive = partial(dist.recv, received, other, group)
    is_posted = case == cases.IRECV and name != cases.BARE_PIPE
    if name == cases.BARE_PIPE:
        address = f"unix://{me.directory}/pipe"
        pipe = shmtransport.connect(address) if me.rank else shmtransport.listen(address).accept()
        send, receive = partial(pipe.send, sent.numpy()), partial(pipe.recv_into, received.numpy())

    def round_trip() -> float:
        sent[samples] += 1
        wait = dist.irecv(received, other, group).wait if is_posted else receive
        dist.barrier()
        started = time.perf_counter()
        for call in (wait, send) if me.rank else (send, wait):
            call()
        seconds = time.perf_counter() - started
        _check(torch.equal(received[samples], sent[samples]), case, name)
        return seconds / 2

    return round_trip


def _all_reduce(me: Rank, case: Case, name: str, group: Any) -> Operation:
    tensor = torch.empty(case.message_bytes // 4)

    def write_and_reduce() -> float:
        # Without torchrun, each rank has a thread for every CPU.
        torch.set_num_threads(1 if name == cases.ONE_THREAD else case.cpus)
        started = time.perf_counter()
        tensor.fill_(me.rank + 1)
        if case == cases.FRESH:
            dist.barrier()
            started = time.perf_counter()
        dist.all_reduce(tensor, group=group)
        seconds = time.perf_counter() - started
        _check(bool((tensor.numpy()[::1021] == 3).all()), case, name)
        return seconds

    return write_and_reduce


_OPERATIONS = {
    **dict.fromkeys((cases.DDP_SMALL, cases.DDP_LARGE), _ddp_step),
    **dict.fromkeys((cases.RECV, cases.IRECV), _transfer),
    **dict.fromkeys((cases.FRESH, cases.WITH_WRITE), _all_reduce),
}


def main(me: Rank, case: Case, seconds: float) -> dict[str, float]:
    """Return each contender's median seconds for one operation."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: case.cpus])
    dist.init_process_group("shm", me.init_method, rank=me.rank, world_size=me.size)
    gloo = dist.new_group(backend="gloo")
    operations = {
        name: _OPERATIONS[case](me, case, name, gloo if name == GLOO else dist.group.WORLD)
        for name in case.contenders
    }
    times: dict[str, list[float]] = {name: [] for name in operations}
    ends, goes_on, turn = time.perf_counter() + seconds * len(times), torch.tensor(True), 0
    while goes_on:
        for name in alternate(case.contenders, turn := turn + 1):
            dist.barrier()
            operations[name]()  # the warm-up
            times[name] += [operations[name]() for _ in range(case.batch)]
        dist.broadcast(goes_on.fill_(time.perf_counter() < ends), 0)
    dist.destroy_process_group()
    return {name: statistics.median(each) for name, each in times.items()}
