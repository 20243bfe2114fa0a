"""Large objects are copied and unpickled off the loop, and cancellations still lose nothing."""

import asyncio
import pickle
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from shmtransport import BusyError, ClosedError, PeerDiedError, _objects
from shmtransport.aio._pipe import _THREAD_BYTES
from support import CALL_TIMEOUT
from support.aio import cancel, connected, until

LARGE = random.Random(0).randbytes(_THREAD_BYTES + 1)
gate = types.SimpleNamespace(enter=lambda: None)


class Gated:
    """Unpickling it calls `gate.enter`, and gives the thread that did."""

    def __reduce__(self):
        return _enter, ()


def _enter():
    gate.enter()
    return threading.current_thread()


@pytest.fixture
def opened(monkeypatch):
    """The event that `Gated` waits for."""
    event = threading.Event()
    monkeypatch.setattr(gate, "enter", mock.Mock(side_effect=lambda: event.wait(CALL_TIMEOUT)))
    yield event
    event.set()


async def deliver(sender, receiver, obj):
    return (await asyncio.gather(sender.send_object(obj), receiver.recv_object()))[1]


async def test_only_a_large_pickle_is_loaded_on_another_thread():
    array = np.frombuffer(LARGE, np.uint8).copy()
    async with connected("shm-memfd") as (near, far):
        for value in (
            LARGE,
            bytearray(LARGE),
            LARGE.hex(),
            [LARGE[:9] + bytes(n) for n in range(3000)],
        ):
            thread, same, other = await deliver(near, far, (Gated(), value, array))
            assert thread is not threading.current_thread()
            assert (type(same), same) == (type(value), value)
            assert other.flags.writeable
            assert other.tobytes() == LARGE
        thread, *_ = await deliver(near, far, (Gated(), LARGE[:-1000], array))
        assert thread is threading.current_thread()
        assert far.stats.messages_received == 5


def test_other_threads_run_while_large_bytes_are_copied(monkeypatch):
    """`combine` releases the GIL, and pickle hands it the memory of the new `bytes` itself."""
    monkeypatch.setattr(
        _objects._native, "combine", copy := mock.Mock(wraps=_objects._native.combine)
    )
    assert _objects.load_in_steps(memoryview(pickle.dumps(LARGE, 5))) == LARGE
    assert max(len(call.args[1][0]) for call in copy.mock_calls) > len(LARGE) - (1 << 20)


@pytest.mark.parametrize("then", ["recv_object", "recv", "close"])
async def test_a_cancellation_while_it_is_unpickled_loses_nothing(opened, then):
    async with connected("shm-memfd") as (near, far):
        receiving = asyncio.ensure_future(far.recv_object())
        await near.send_object([Gated(), LARGE])
        await until(lambda: gate.enter.called)
        with pytest.raises(BusyError):
            await far.recv()
        if then == "close":
            await far.close()
            opened.set()
            with pytest.raises(ClosedError):
                await receiving
            return
        await cancel(receiving)
        assert not far.stats.messages_received
        opened.set()
        if then == "recv":
            assert LARGE in await far.recv()
        else:
            assert (await far.recv_object())[1] == LARGE
        assert gate.enter.call_count == 1
        assert await deliver(near, far, LARGE + b"next") == LARGE + b"next"


async def test_a_large_message_that_is_no_pickle_is_used_up():
    whole = pickle.dumps([LARGE], 3)
    async with connected("shm-memfd") as (near, far):
        for message in (
            whole[:-1],
            whole[:-100],
            _objects._TAG + LARGE,
            _objects._TAG + bytes(8) + LARGE,
        ):
            sending = asyncio.ensure_future(near.send(message))
            with pytest.raises(pickle.UnpicklingError):
                await far.recv_object()
            await sending
        assert await deliver(near, far, "next") == "next"


async def test_half_a_message_is_not_unpickled():
    async with connected("shm-memfd") as (near, far):
        assert not near._pipe._offer(_objects.dump([Gated(), LARGE]), 0)
        assert not far._pipe.poll()
        near._pipe._abort()
        with mock.patch.object(gate, "enter") as enter, pytest.raises(PeerDiedError):
            await far.recv_object()
        enter.assert_not_called()


async def test_a_large_strided_array_is_copied_off_the_loop_and_keeps_its_turn(monkeypatch):
    def copy(*arrays, real=np.copyto):
        threads.append(threading.current_thread())
        real(*arrays)

    threads, array = [], np.frombuffer(LARGE * 2, np.uint8)[::2]
    monkeypatch.setattr(np, "copyto", copy)
    async with connected("shm-memfd") as (near, far):
        sending = asyncio.gather(near.send_object(array), near.send_object(array[:9]))
        assert np.array_equal(await far.recv_object(), array)
        assert np.array_equal(await far.recv_object(), array[:9])
        await sending
    assert len(threads) == 2
    assert threads.count(threading.current_thread()) == 1


@pytest.mark.parametrize("obstacle", ["full", "shut down", "no threads"])
async def test_large_objects_do_not_depend_on_the_loops_executor(monkeypatch, opened, obstacle):
    strided = np.frombuffer(LARGE * 2, np.uint8)[::2]
    async with connected("shm-memfd") as (near, far):
        asyncio.get_running_loop().set_default_executor(executor := ThreadPoolExecutor(1))
        occupant = executor.submit(gate.enter)
        if obstacle == "shut down":
            executor.shutdown(wait=False)
        with monkeypatch.context() as patch:
            if obstacle == "no threads":
                patch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError))
            data, array = await deliver(near, far, (LARGE, strided))
        opened.set()
    assert occupant.result()
    assert data == LARGE
    assert np.array_equal(array, strided)


async def test_a_cancelled_send_returns_only_when_no_thread_reads_its_arrays(monkeypatch, opened):
    monkeypatch.setattr(np, "copyto", lambda *_: gate.enter())
    async with connected("shm-memfd") as (near, far):
        sending = asyncio.ensure_future(near.send_object(np.frombuffer(LARGE * 2, np.uint8)[::2]))
        await until(lambda: gate.enter.called)
        sending.cancel()
        for _ in range(10):
            await asyncio.sleep(0)
        assert not sending.done()
        opened.set()
        await asyncio.wait([sending])
        assert sending.cancelled()
        assert await deliver(near, far, "next") == "next"


async def test_stop_iteration_from_a_large_pickle_is_an_error_and_no_hang(monkeypatch):
    monkeypatch.setattr(gate, "enter", mock.Mock(side_effect=StopIteration))
    async with connected("shm-memfd") as (near, far):
        with pytest.raises(pickle.UnpicklingError, match="StopIteration"):
            await asyncio.wait_for(deliver(near, far, (Gated(), LARGE)), CALL_TIMEOUT)
        assert await deliver(near, far, "next") == "next"
