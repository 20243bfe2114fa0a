"""Pipes in an event loop, for tests."""

import asyncio
import contextlib

from shmtransport import aio
from support import KEY, new_address


def listen(transport, **options):
    return aio.listen(new_address(transport), transports=[transport], authkey=KEY, **options)


@contextlib.asynccontextmanager
async def connected(transport, **options):
    async with (
        await listen(transport, **options) as listener,
        await aio.connect(listener.address, authkey=KEY, **options) as near,
        await listener.accept() as far,
    ):
        assert near.transport == far.transport == transport
        yield near, far


async def until(condition):
    while not condition():
        await asyncio.sleep(0)


async def asleep(end, call):
    """Start a call on a pipe or a listener, and return its task once it waits on the descriptor."""
    task = asyncio.ensure_future(call)
    await until(lambda: task.done() or task._fut_waiter in end._waiters._futures)
    return task


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
