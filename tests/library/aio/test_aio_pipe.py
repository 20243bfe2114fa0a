"""Sending, receiving, cancelling and closing in an event loop."""

import asyncio
import contextlib
import itertools
import math
import random
import select
from unittest import mock

import numpy as np
import pytest

import shmtransport
import support
from shmtransport import BusyError, ClosedError, PeerClosedError, PeerDiedError, aio
from shmtransport.aio import _pipe
from support import CALL_TIMEOUT, CLOG, KEY, running
from support.aio import asleep, cancel, connected, listen, until

LARGE = random.Random(0).randbytes(1 << 20) * 12
each_kind = pytest.mark.parametrize("transport", ["shm-memfd", "uds", "tcp"])


async def deliver(sender, receiver, message):
    return (await asyncio.gather(sender.send(message), receiver.recv()))[1]


async def test_messages_cross_both_ways_at_once(transport):
    async with connected(transport) as (near, far):
        for message in (b"", b"x", LARGE):
            both = deliver(near, far, message), deliver(far, near, message)
            assert await asyncio.gather(*both) == [message, message]
        assert near.stats == (3, len(LARGE) + 1) * 2
        assert near.selection[-1].transport == transport
        assert repr(near).startswith("<shmtransport.aio.Pipe to pid ")
        assert not near.closed
    assert near.closed


@pytest.mark.parametrize(("timeout", "error"), [("1", TypeError), (math.nan, ValueError)])
async def test_a_bad_timeout_is_refused_even_by_a_call_that_need_not_wait(timeout, error):
    async with connected("shm-memfd") as (near, far):
        with pytest.raises(error):
            await near.send(b"never", timeout)
        await near.send(b"kept")
        with pytest.raises(error):
            await far.recv(timeout)
        assert await far.recv() == b"kept"


async def test_it_talks_to_a_blocking_pipe(transport):
    def serve(address):
        with shmtransport.connect(address, authkey=KEY) as pipe:
            pipe.send_object(pipe.recv_object() + 1)
            pipe.send(b"one")
            pipe.send(b"two")

    async with await listen(transport) as listener, asyncio.TaskGroup() as group:
        group.create_task(asyncio.to_thread(serve, listener.address))
        async with await listener.accept() as pipe:
            await pipe.send_object(np.arange(1 << 20))
            assert (await pipe.recv_object() == np.arange(1 << 20) + 1).all()
            assert [message async for message in pipe] == [b"one", b"two"]


async def test_a_message_from_reserve_survives_a_cancellation_halfway(monkeypatch):
    monkeypatch.setattr(_pipe, "_SLICE_SECONDS", -1)
    async with connected("shm-memfd") as (near, far):
        task = await asleep(far, far.recv())
        with near._pipe.reserve(len(LARGE)) as buffer:
            buffer[:] = LARGE
        await until(far._pipe._pending_bytes)
        await cancel(task)
        assert await far.recv() == LARGE
        assert near._pipe.copies.sent == 0


@each_kind
async def test_a_receive_that_is_cancelled_as_its_message_arrives_loses_nothing(transport):
    async with connected(transport) as (near, far):
        for iterations in range(4):
            task = await asleep(far, far.recv())
            near._pipe.send(b"message")
            for _ in range(iterations):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert (await far.recv() if task.cancelled() else task.result()) == b"message"
        assert far.stats.messages_received == 4


@each_kind
async def test_a_receive_that_is_cancelled_again_and_again_loses_nothing(transport, monkeypatch):
    monkeypatch.setattr(_pipe, "_SLICE_SECONDS", -1)
    async with connected(transport) as (near, far):
        sending, halfway = asyncio.ensure_future(near.send(LARGE)), 0
        while True:
            task = asyncio.ensure_future(far.recv())
            for _ in range(3):
                await asyncio.sleep(0)
            if task.done():
                break
            await cancel(task)
            halfway += bool(far._pipe._pending_bytes())
        await sending
        assert halfway
        assert task.result() == LARGE


@each_kind
@pytest.mark.parametrize("is_read_meanwhile", [False, True])
async def test_a_cancelled_send_is_never_delivered(transport, is_read_meanwhile):
    async with connected(transport) as (near, far):
        sending = asyncio.ensure_future(near.send(CLOG))
        await until(near._pipe._progress)
        queued = asyncio.ensure_future(near.send(b"queued"))
        last = asyncio.ensure_future(near.send(b"last"))
        await until(lambda: near._senders == 3)
        if is_read_meanwhile:
            far._pipe.poll()
        await cancel(queued)
        await cancel(sending)
        assert await far.recv() == b"last"
        await last
        await cancel(await asleep(near, near.send(CLOG)))
        assert await deliver(near, far, b"alone") == b"alone"
        assert near.stats.messages_sent == 2


@each_kind
async def test_timeouts_name_the_peer_and_leave_the_pipe_usable(transport):
    async with connected(transport) as (near, far):
        with pytest.raises(TimeoutError, match=r"no whole message came from .*pid"):
            await far.recv(0)
        with pytest.raises(TimeoutError, match=f"did not take a message of {len(CLOG)} bytes"):
            await near.send(CLOG, timeout=0.001)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(far.recv(), 0.001)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.001):
                await near.send_object(CLOG)
        with pytest.raises(ValueError, match="NaN"):
            await near.send(CLOG, float("nan"))
        assert await deliver(near, far, b"next") == b"next"


@each_kind
async def test_tasks_that_send_at_once_take_turns(transport):
    async def send(number):
        for size in (1, 3 << 20, 5000):
            await near.send(bytes([number]) * size)

    async with connected(transport) as (near, far), asyncio.TaskGroup() as group:
        for number in range(4):
            group.create_task(send(number))
        messages = [await far.recv() for _ in range(12)]
    for number in range(4):
        wanted = [bytes([number]) * size for size in (1, 3 << 20, 5000)]
        assert [each for each in messages if each[0] == number] == wanted


async def test_messages_arrive_in_the_order_of_the_calls(monkeypatch):
    async def send(seed):
        for pauses in random.Random(seed).choices(range(3), k=100):
            await near.send_object(next(numbers))
            for _ in range(pauses):
                await asyncio.sleep(0)

    async with connected("shm-memfd") as (near, far):
        numbers, clock = itertools.count(), itertools.count(step=_pipe._SLICE_SECONDS / 10)
        monkeypatch.setattr(_pipe, "monotonic", clock.__next__)
        await asyncio.gather(*map(send, range(3)))
        assert [await far.recv_object() for _ in range(300)] == list(range(300))


async def test_receiving_a_reserved_message_does_not_use_up_a_senders_wake_up(monkeypatch):
    monkeypatch.setattr(_pipe, "_SLICE_SECONDS", math.inf)
    async with connected("shm-memfd") as (near, far):
        message = bytes(near.ring_bytes)
        sending = await asleep(near, near.send(message))
        far._pipe.poll()  # which makes space, and says so on the socket that passes the segment
        with far._pipe.reserve(1 << 20):
            pass
        assert len(await near.recv()) == 1 << 20
        assert far._pipe.copies.sent == 0
        assert select.select([near._waiters._descriptor], [], [], 0)[0]
        assert await far.recv() == message
        await sending


def test_a_pipe_closes_after_a_loop_was_closed_under_a_waiting_task():
    with support.connected("shm-memfd") as (blocking, far):
        near, loop = aio.Pipe(blocking), asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)  # it reports the task that never ended
        loop.run_until_complete(asleep(near, near.recv()))
        loop.close()
        asyncio.run(near.close())
        with pytest.raises(PeerClosedError):
            far.recv()


async def test_a_second_loop_cannot_wait_at_the_same_time():
    async with connected("shm-memfd") as (near, far):
        task = await asleep(near, near.recv())
        with pytest.raises(RuntimeError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, near.send(CLOG, CALL_TIMEOUT))
        await far.send(b"fine")
        assert await task == b"fine"


@each_kind
async def test_a_step_copies_little_even_where_the_ring_holds_it_all(transport, monkeypatch):
    monkeypatch.setattr(_pipe, "_SLICE_SECONDS", -1)
    async with connected(transport, ring_bytes=16 << 20) as (near, far):
        sending = asyncio.ensure_future(near.send(LARGE))
        receiving = None if near.ring_bytes else asyncio.ensure_future(far.recv())
        progress = [0]
        while not sending.done():
            await asyncio.sleep(0)
            progress.append(near._pipe._progress())
        assert max(b - a for a, b in itertools.pairwise(progress)) < 4 << 20
        if not receiving:
            receiving, iterations = asyncio.ensure_future(far.recv()), itertools.count()
            await until(lambda: next(iterations) and receiving.done())
            assert next(iterations) > 4
        assert await receiving == LARGE


async def test_calls_that_never_have_to_wait_let_other_tasks_run(monkeypatch):
    async with connected("shm-memfd") as (near, far):
        clock = itertools.count(step=_pipe._SLICE_SECONDS / 10)
        monkeypatch.setattr(_pipe, "monotonic", clock.__next__)
        for call in (lambda: near.send(b"x"), far.recv):
            iterations = itertools.count()
            other = asyncio.ensure_future(until(lambda counter=iterations: next(counter) < 0))
            for _ in range(100):
                await call()
            await cancel(other)
            assert 5 < next(iterations) < 20


async def test_sparse_messages_are_seldom_polled_for(monkeypatch):
    async with connected("shm-memfd") as (near, far):
        monkeypatch.setattr(_pipe, "_POLL_SECONDS", -1)
        monkeypatch.setattr(_pipe, "os", system := mock.Mock())
        for _ in range(600):
            task = await asleep(far, far.recv())
            await near.send(b"x")
            await task
        assert system.sched_yield.call_count == 9  # after 1, 3, 7 and up to 255 skipped polls


@each_kind
async def test_an_idle_pipe_is_not_woken(transport):
    async with connected(transport) as (near, far):
        await deliver(near, far, b"first")
        task = await asleep(far, far.recv())
        sleep = task._fut_waiter
        for _ in range(20):
            await asyncio.sleep(0)
        assert not sleep.done()
        await cancel(task)


async def test_misuse_gets_the_errors_of_a_blocking_pipe():
    async with connected("shm-memfd", max_message_bytes=99) as (near, far):
        task = await asleep(far, far.recv())
        with pytest.raises(BusyError):
            await far.recv_object()
        with pytest.raises(shmtransport.MessageTooLargeError):
            await near.send(bytes(100))
        for buffer in ("text", np.array([None])):
            with pytest.raises(TypeError):
                await near.send(buffer)
        await near.send(b"fine")
        assert await task == b"fine"


async def test_a_buffer_cannot_be_resized_until_its_send_has_ended():
    async with connected("shm-memfd") as (near, far):
        task = await asleep(near, near.send(buffer := bytearray(CLOG)))
        with pytest.raises(BufferError):
            buffer.clear()
        task.cancel()
        with pytest.raises(asyncio.CancelledError) as kept:
            await task
        buffer.clear()
        assert kept.traceback
        dates = np.arange(1 << 20).astype("M8[s]")
        assert await deliver(near, far, dates) == dates.tobytes()


@each_kind
async def test_a_close_wakes_the_tasks_at_both_ends(transport):
    async with connected(transport) as (near, far):
        calls = near.recv(), near.send(CLOG)
        tasks = [await asleep(near, call) for call in calls]
        tasks.append(asyncio.ensure_future(near.send(b"queued")))
        await until(lambda: near._senders == 2)
        closing = asyncio.ensure_future(near.close())
        for task in tasks:
            with pytest.raises(ClosedError):
                await task
        # The close frame of a full socket is sent only if the peer reads soon enough.
        with pytest.raises(PeerClosedError if far.ring_bytes else (PeerClosedError, PeerDiedError)):
            await far.recv()
        await closing
    async with connected(transport) as (near, far):
        task = await asleep(far, far.recv())
        await near.close()
        with pytest.raises(PeerClosedError):
            await task


@each_kind
async def test_a_death_wakes_a_receiver_and_a_sender(transport):
    peer = "pipe = shmtransport.connect(sys.argv[1], authkey=KEY); sys.stdin.read()"
    async with await listen(transport) as listener:
        with running(peer, listener.address) as process:
            pipe = await listener.accept()
            tasks = [await asleep(pipe, call) for call in (anext(pipe), pipe.send(CLOG))]
            process.kill()
            for task in tasks:
                with pytest.raises(PeerDiedError, match=f"pid {process.pid} "):
                    await task
            await pipe.close()


async def in_block(pipe):
    async with pipe:
        await pipe.recv()


async def in_finally(pipe):
    try:
        await pipe.recv()
    finally:
        await pipe.close()


async def shielded(pipe):
    try:
        await pipe.recv()
    finally:
        await asyncio.shield(pipe.close())  # in a task of its own, as with gather and wait_for


async def in_except(pipe):
    try:
        await pipe.recv()
    except asyncio.CancelledError:
        await pipe.close()


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (in_block, PeerDiedError),
        (in_finally, PeerDiedError),
        (shielded, PeerDiedError),
        (in_except, PeerClosedError),
    ],
)
async def test_a_task_that_is_cut_short_does_not_look_finished(use, error):
    async with connected("shm-memfd") as (near, far):
        (task := await asleep(near, use(near))).cancel()
        with pytest.raises(error):
            await far.recv()
        await asyncio.wait([task])


async def fill(pipe):
    with contextlib.suppress(TimeoutError):
        while True:
            await pipe.send(bytes(1 << 16), 0)


async def test_a_tcp_close_waits_without_blocking_and_can_be_resumed():
    async with connected("tcp") as (near, far):
        await fill(near)
        closing = asyncio.ensure_future(near.close())
        await until(lambda: closing._fut_waiter)
        await cancel(closing)
        assert not near.closed
        closing = asyncio.ensure_future(near.close())
        assert len([await far.recv() for _ in range(near.stats.messages_sent)]) > 1
        await closing
        assert near.closed


async def test_a_tcp_close_reports_what_it_could_not_deliver():
    async with connected("tcp") as (near, _):
        await fill(near)
        with pytest.raises(TimeoutError, match="has not taken every message"):
            await near.close(0)
        assert near.closed


async def test_a_close_reports_unread_messages_unless_that_would_hide_an_error():
    for error, raised in ((None, PeerDiedError), (KeyError, KeyError)):
        async with connected("shm-memfd") as (near, far):
            with pytest.raises(raised):  # noqa: PT012
                async with near:
                    await near.send(b"unread")
                    far._pipe._abort()
                    if error:
                        raise error


async def test_a_pipe_that_gets_no_descriptor_is_closed():
    blocking = mock.Mock(**{"_join_loop.side_effect": OSError("no descriptor")})
    with pytest.raises(OSError, match="no descriptor"):
        aio.Pipe(blocking)
    blocking._abort.assert_called_once()


async def test_polling_goes_on_although_half_of_the_polls_fail(monkeypatch):
    async with connected("shm-memfd") as (near, far):
        await far.send(b"so that a poll that has time succeeds")
        monkeypatch.setattr(_pipe, "monotonic", itertools.count().__next__)
        monkeypatch.setattr(_pipe.os, "sched_yield", sched_yield := mock.Mock())
        for _ in range(80):
            seconds = 9 if sched_yield.call_count % 4 >= 2 else 0
            monkeypatch.setattr(_pipe, "_POLL_SECONDS", seconds)
            await near._poll(_pipe._READABLE)
        assert sched_yield.call_count == 40  # each two failures skip four polls
