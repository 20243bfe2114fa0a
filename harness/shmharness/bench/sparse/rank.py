"""The writer, rank 0, and the reader of the sparse benchmark."""

import contextlib
import random
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import shmtransport
from shmharness.bench.broadcast import VLLM
from shmharness.bench.ranks import Rank
from shmharness.bench.sparse import GAPS, MEASURES, PIPE, QUEUE, SLEEPING
from shmharness.container.peers.vllm_queue import load_queue

_WARM_UP = 10


def _connect(
    me: Rank, control: Connection, contender: str, traffic: str, closing: contextlib.ExitStack
) -> Callable[..., Any]:
    """Return the writer's function for sending, or the reader's for receiving."""
    if contender == PIPE:
        return control.recv_bytes if me.rank else control.send_bytes
    if traffic != QUEUE:
        address = f"unix://{me.directory}/pipe"
        if me.rank:
            return closing.enter_context(shmtransport.connect(address)).recv
        with shmtransport.listen(address) as listener:
            return closing.enter_context(listener.accept()).send
    kind: Any = load_queue() if contender == VLLM else shmtransport.MessageQueue
    if me.rank:
        options = {"busy_poll": 0} if contender == SLEEPING else {}
        queue = kind.create_from_handle(control.recv(), 0, **options)
    else:
        control.send((queue := kind(1, 1)).export_handle())
    queue.wait_until_ready()
    closing.callback(queue.shutdown)
    return queue.dequeue if me.rank else queue.enqueue  # type: ignore[no-any-return]


def main(
    me: Rank,
    ends: tuple[Connection, Connection],
    contender: str,
    traffic: str,
    message_bytes: int,
    seconds: float,
) -> dict[str, float]:
    """Return the median seconds from a send to its receive, and each end's share of a CPU."""
    control, rng, now = ends[me.rank], random.Random(0), time.perf_counter
    count = _WARM_UP + max(int(seconds / statistics.mean(GAPS[traffic])), _WARM_UP)
    plan = [(rng.uniform(*GAPS[traffic]), rng.randbytes(message_bytes)) for _ in range(count)]
    with contextlib.ExitStack() as closing:
        move, times = _connect(me, control, contender, traffic, closing), []
        for number, (gap, message) in enumerate(plan):
            if number == _WARM_UP:
                used, began = time.process_time(), now()
            if me.rank:
                received = move()
                times.append(now())
                if received != message:
                    raise SystemExit("what arrived is not what was sent")
            else:
                time.sleep(gap)
                times.append(now())
                move(message)
        load = (time.process_time() - used) / (now() - began)
        if me.rank:
            control.send((times, load))
            return {}
        arrivals, readers_load = control.recv()
    delays = [end - start for start, end in zip(times, arrivals, strict=True)]
    latency = statistics.median(delays[_WARM_UP:])
    return dict(zip(MEASURES, (latency, readers_load, load), strict=True))
