"""Listening and connecting in an event loop."""

import _thread
import asyncio
import socket
import threading
from unittest import mock

import pytest

import shmtransport
from shmtransport import ClosedError, aio
from shmtransport._net.address import TcpAddress
from support import KEY, new_address, run
from support.aio import asleep, cancel, listen, until


def test_asyncio_is_loaded_only_on_first_use():
    source = "print('asyncio' in sys.modules, shmtransport.aio.connect.__name__)"
    assert run(source) == "False connect\n"


async def test_many_pipes_connect_at_once_and_start_no_thread(transport):
    async with await listen(transport) as listener:
        with (
            mock.patch.object(_thread, "start_new_thread", side_effect=AssertionError),
            mock.patch.object(threading.Thread, "start", side_effect=AssertionError),
        ):
            pipes = await asyncio.gather(
                *(listener.accept() for _ in range(8)),
                *(aio.connect(listener.address, authkey=KEY) for _ in range(8)),
            )
    assert [pipe.transport for pipe in pipes] == [transport] * 16
    await asyncio.gather(*(pipe.close() for pipe in pipes))


async def test_a_connect_waits_for_its_listener():
    address = new_address()
    with pytest.raises(TimeoutError, match="nothing listens there"):
        await aio.connect(address, 0.01)
    connecting = asyncio.ensure_future(aio.connect(address, None))
    await until(lambda: connecting._fut_waiter)
    async with await aio.listen(address) as listener, await connecting, await listener.accept():
        assert repr(listener) == f"<shmtransport.aio.Listener on {address}>"


async def test_a_handshake_that_is_cancelled_or_times_out_hangs_up():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        silent.setblocking(False)
        loop, task = (
            asyncio.get_running_loop(),
            asyncio.ensure_future(aio.connect(address, insecure=True)),
        )
        with (await loop.sock_accept(silent))[0] as sock:
            await cancel(task)
            while await loop.sock_recv(sock, 999):
                pass
        with pytest.raises(TimeoutError, match="it did not answer"):
            await aio.connect(address, 0.01, insecure=True)


async def test_a_host_name_is_looked_up_off_the_loop(monkeypatch):
    look_up, answer = TcpAddress._look_up, threading.Event()

    def when_allowed(address, flags):
        assert flags or (threading.current_thread() != threading.main_thread() and answer.wait())
        return look_up(address, flags)

    monkeypatch.setattr(TcpAddress, "_look_up", when_allowed)
    try:
        with pytest.raises(TimeoutError, match="cannot be looked up just now"):
            await aio.connect("tcp://localhost:0", 0.01, authkey=KEY)
    finally:
        answer.set()
    async with await aio.listen("tcp://localhost:0", authkey=KEY) as listener:
        address = f"tcp://localhost:{listener.address.rpartition(':')[2]}"
        async with await aio.connect(address, authkey=KEY) as pipe, await listener.accept():
            assert pipe.transport == "shm-memfd"


async def test_refusals_are_those_of_a_blocking_pipe():
    for call in (aio.listen, aio.connect):
        with pytest.raises(ValueError, match="needs authkey="):
            await call("tcp://127.0.0.1:0")
    async with await listen("uds") as listener:
        with pytest.raises(shmtransport.AuthenticationError):
            await aio.connect(listener.address, authkey=b"another")
        with pytest.raises(shmtransport.NoTransportError):
            await aio.connect(listener.address, authkey=KEY, transports=["shm-memfd"])
        with pytest.raises(TimeoutError, match="nobody connected"):
            await listener.accept(0)


async def test_a_cancelled_accept_loses_no_client_and_a_close_wakes_the_rest():
    async with await listen("uds") as listener:
        task = await asleep(listener, listener.accept())
        with shmtransport.connect(listener.address, authkey=KEY):
            await cancel(task)
            await (await listener.accept()).close()
        tasks = [await asleep(listener, listener.accept()) for _ in range(2)]
    for call in (*tasks, listener.accept()):
        with pytest.raises(ClosedError):
            await call
