"""One rank of the asyncio benchmark. Rank 0 sends numbered messages, and rank 1 echoes them."""

import asyncio
import itertools
import os
import socket
from collections.abc import Sequence

from shmharness.bench import timing
from shmharness.bench.ranks import Rank
from shmharness.bench.results import OURS, Case
from shmtransport import aio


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


async def _open(rank: Rank, contender: str, sock: socket.socket) -> aio.Pipe | _Streams:
    if contender != OURS:
        return _Streams(*await asyncio.open_unix_connection(sock=sock))
    if rank.rank:
        return await aio.connect(f"unix://{rank.directory}/pipe", transports=["shm-memfd"])
    async with await aio.listen(f"unix://{rank.directory}/pipe") as listener:
        return await listener.accept()


async def _echo(pipe: aio.Pipe | _Streams) -> float:
    while message := await pipe.recv():
        await pipe.send(message)
    return 0  # only rank 0 measures


async def _time(pipe: aio.Pipe | _Streams, case: Case, seconds: float) -> float:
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
            figures.append(
                timing.idle_percent(lambda _: runner.run(asyncio.wait_for(pipe.recv(), idle)), idle)
            )
            runner.run(pipe.send(b""))
        runner.run(pipe.close())
    return figures
