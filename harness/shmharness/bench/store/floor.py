"""The floor for clients that wait for each response: the same processes and pipes, but no store."""

import contextlib
import os
import time

from shmharness.bench.ranks import Rank
from shmtransport import PeerClosedError, connect, listen


def main(me: Rank, message: bytes, seconds: float) -> float:
    """Pass a message to and fro between rank 0 and each other rank, and return a trip's seconds."""
    address = f"unix://{me.directory}/pipe"
    if me.rank:
        with connect(address) as pipe, contextlib.suppress(PeerClosedError):
            while True:
                pipe.send(pipe.recv())
        return 0
    with listen(address) as listener, contextlib.ExitStack() as stack:
        pipes = [stack.enter_context(listener.accept()) for _ in range(me.size - 1)]
        ready, count, began = pipes, 0, time.monotonic()
        while (elapsed := time.monotonic() - began) < seconds or not count:
            for pipe in ready:
                pipe.send(message)
            if not (ready := [pipe for pipe in pipes if pipe.poll() and pipe.recv() == message]):
                os.sched_yield()
            count += len(ready)
    return elapsed / count
