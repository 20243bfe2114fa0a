"""When a descriptor is registered with the loop."""

import asyncio
import socket
from unittest import mock

import pytest

from shmtransport.aio._waiters import Waiters


@pytest.fixture
def ends():
    near, far = socket.socketpair()
    with near, far:
        yield near, far


def test_a_task_that_waits_again_at_once_is_registered_once_and_woken_only_by_data(ends):
    near, far = ends

    async def main():
        loop, waiters = asyncio.get_running_loop(), Waiters(near.fileno(), near)
        with mock.patch.object(loop, "add_reader", wraps=loop.add_reader) as add:
            for byte in (b"1", b"2", b"3"):
                loop.call_soon(loop.call_soon, loop.call_soon, far.send, byte)
                await waiters.wait()
                assert near.recv(1, socket.MSG_DONTWAIT) == byte
        await asyncio.sleep(0)
        return add.call_count, loop.remove_reader(near)

    assert asyncio.run(main()) == (1, False)


def test_data_that_a_woken_task_leaves_unread_wakes_it_again(ends):
    near, far = ends

    async def main():
        waiters = Waiters(near.fileno(), near)
        far.send(b"x")
        for _ in range(3):
            await waiters.wait()
        return near.recv(1)

    assert asyncio.run(main()) == b"x"


@pytest.mark.parametrize("has_owner", [True, False])
def test_a_woken_task_can_close_the_descriptor(ends, has_owner):
    near, far = ends

    async def main():
        waiters = Waiters(near.fileno(), near if has_owner else None)
        far.send(b"x")
        await waiters.wait()
        if has_owner:
            waiters.wake()
        return asyncio.get_running_loop().remove_reader(near)

    assert asyncio.run(main()) is False
