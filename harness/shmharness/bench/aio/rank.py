"""One rank of the asyncio benchmark. Rank 0 sends numbered messages, and rank 1 echoes them."""

import asyncio
import itertools
import os
import socket
from collections.abc import Sequence

from shmharness.bench import timing
from shmharness.bench.aio import FLOOR, STREAMS
from shmharness.bench.ranks import Rank
from shmharness.bench.results import Case
from shmtransport import Pipe, aio, connect, listen


class _Streams:
    """Messages on a stream, each after its length and in one write with it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def send(self, message: bytes) -> None:
        self._writer.write(len(message).to_bytes(4) + message)
        await self._writer.drain()

    async def recv(self) -> bytes:
        return await self._reader.readexactly(int.from_bytes(await self._reader.readexactly(4)))

    async def close(self) -> None:
        self._writer.close()


class _Blocking:
    """The floor: a pipe that blocks the loop, so that a wait costs only the kernel's wake-up."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe

    async def send(self, message: bytes) -> None:
        self._pipe.send(message)

    async def recv(self, timeout: float | None = None) -> bytes:
        return self._pipe.recv(timeout)

    async def close(self) -> None:
        self._pipe.close()


_End = aio.Pipe | _Streams | _Blocking


async def _open(rank: Rank, contender: str, sock: socket.socket) -> _End:
    if contender == STREAMS:
        return _Streams(*await asyncio.open_unix_connection(sock=sock))
    address = f"unix://{rank.directory}/pipe"
    wrap = _Blocking if contender == FLOOR else aio.Pipe
    if rank.rank:
        return wrap(connect(address, transports=["shm-memfd"]))
    with listen(address) as listener:
        return wrap(listener.accept())


async def _echo(pipe: _End) -> float:
    while message := await pipe.recv():
        await pipe.send(message)
    return 0  # only rank 0 measures


async def _time(pipe: _End, case: Case, seconds: float) -> float:
    is_sparse, numbers = case.batch == 1, itertools.count()
    batches = timing.Batches(seconds / 10 if is_sparse else seconds)  # pauses are not counted
    while batches.wants_more():
        messages = [next(numbers).to_bytes(case.message_bytes) for _ in range(case.batch)]
        await asyncio.sleep(0.001 if is_sparse else 0)  # long enough for the peer to fall asleep
        with batches:
            for message in messages:
                await pipe.send(message)
                if await pipe.recv() != message:
                    raise SystemExit("what came back is not what was sent")
    await pipe.send(b"")
    return batches.median() / case.batch


def main(
    rank: Rank,
    sockets: Sequence[socket.socket],
    contender: str,
    cases: Sequence[Case],
    seconds: float,
) -> list[float]:
    """Return the seconds of a round trip in each case, and then a receiver's idle percentage."""
    cpus, figures = sorted(os.sched_getaffinity(0)), []
    with asyncio.Runner() as runner:
        pipe = runner.run(_open(rank, contender, sockets[rank.rank]))
        for case in cases:
            os.sched_setaffinity(0, cpus[: case.cpus])
            figures.append(runner.run(_echo(pipe) if rank.rank else _time(pipe, case, seconds)))
        if rank.rank:
            runner.run(pipe.recv())
        else:
            idle = timing.idle_seconds(seconds)
            wait = pipe.recv(idle) if isinstance(pipe, _Blocking) else pipe.recv()
            figures.append(
                timing.idle_percent(lambda _: runner.run(asyncio.wait_for(wait, idle)), idle)
            )
            runner.run(pipe.send(b""))
        runner.run(pipe.close())
    return figures
