"""Many connectors on one thread."""

import contextlib
import errno
import select
import socket

import pytest

from shmtransport._net.control import InterleavingDriver, Wait, run_all
from shmtransport._options import Deadline


@pytest.fixture
def socket_pair():
    with contextlib.ExitStack() as stack:
        yield lambda: [stack.enter_context(end) for end in socket.socketpair()]


async def readable(sock, seconds=None):
    async def steps():
        await Wait(sock, select.POLLIN)
        return sock.recv(1, socket.MSG_DONTWAIT)

    return await InterleavingDriver().run(steps(), Deadline(seconds))


def test_a_connector_that_waits_holds_up_no_other(socket_pair):
    (first, to_first), (second, to_second), got = socket_pair(), socket_pair(), []

    async def waits():
        got.append(await readable(first))

    async def wakes():
        to_second.send(b"2")
        got.append(await readable(second))
        to_first.send(b"1")

    run_all([waits(), wakes()], 2)
    assert got == [b"2", b"1"]


@pytest.mark.parametrize("at_once", [1, 3])
def test_only_so_many_connectors_are_under_way(socket_pair, at_once):
    running, counts = set(), []

    async def connector(sock, peer):
        running.add(sock)
        counts.append(len(running))
        peer.send(b"x")
        await readable(sock)
        running.remove(sock)

    run_all([connector(*socket_pair()) for _ in range(7)], at_once)
    assert (len(counts), max(counts), running) == (7, at_once, set())


def test_a_timeout_reaches_its_own_connector_and_then_closes_all(socket_pair):
    connectors = [readable(socket_pair()[0], seconds) for seconds in (None, 0, None)]
    with pytest.raises(TimeoutError) as caught:
        run_all(connectors, 2)
    assert caught.value.errno == errno.ETIMEDOUT
    assert [each.cr_frame for each in connectors] == [None] * 3
