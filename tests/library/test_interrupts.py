"""After Ctrl-C in any blocking call, nothing hangs or is lost, and the object is still usable."""

import _thread
import contextlib
import gc
import operator
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import shmtransport
from shmtransport import PeerClosedError, PeerDiedError, Store, _native
from shmtransport._group.collectives.hierarchical import HierarchicalCollectives
from shmtransport._group.send_recv import Send
from shmtransport._os.locks import RLock
from support import CALL_TIMEOUT, CLOG, KEY, connected, in_thread, listen, new_address, wait_until
from support.groups import LAYOUTS, outcomes
from support.groups import formed as formed_group
from support.interrupts import Storm, interrupt
from support.queues import formed as formed_queue

COUNT = 1500


class Slow:
    """Unpickling it runs Python code, in which a signal's handler can raise."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return _rebuild, (self.number,)


def _rebuild(number):
    return sum(1 for _ in range(300)) - 300 + number


def objects():
    """Each arrives as its number, or as a list that starts with it."""
    return (
        (number, Slow(number), [number, *map(str, range(300))])[number % 3]
        for number in range(COUNT)
    )


def numbers(storm, receive):
    received = [storm.retry(receive, CALL_TIMEOUT) for _ in range(COUNT)]
    return [each[0] if isinstance(each, list) else each for each in received]


def test_recv_object(pipes):
    near, far = pipes
    with in_thread(lambda: [near.send_object(each) for each in objects()]), Storm(10e-6) as storm:
        assert numbers(storm, far.recv_object) == [*range(COUNT)]
    assert storm.count > 20


def test_dequeue(transport):
    with (
        formed_queue([transport], max_chunks=COUNT) as (writer, (reader,)),
        in_thread(lambda: [writer.enqueue(each) for each in objects()]),
        Storm(10e-6) as storm,
    ):
        assert numbers(storm, reader.dequeue) == [*range(COUNT)]
    assert storm.count > 20


def test_dequeue_of_messages_that_use_the_socket_fallback():
    messages = [bytes([number]) * 1_000_000 for number in range(4)]
    with formed_queue(["shm-memfd"] * 2, max_chunk_bytes=4096) as (writer, readers):
        for message in messages:
            writer.enqueue(message)
        for reader in readers:
            with Storm(10e-6) as storm:
                assert [storm.retry(reader.dequeue, CALL_TIMEOUT) for _ in messages] == messages
            assert reader._reader.fallback.stats.messages_received


def test_an_interrupted_object_can_still_be_taken_as_bytes():
    class Interrupts:
        def __reduce__(self):
            return signal.default_int_handler, (signal.SIGINT, None)

    with connected("shm-memfd") as (near, far):
        near.send_object(Interrupts())
        with pytest.raises(KeyboardInterrupt):
            far.recv_object()
        assert far.poll()
        assert b"default_int_handler" in far.recv(0)


def test_accept():
    with listen("uds") as listener, Storm(3e-6) as storm:
        for number in range(200):
            with shmtransport.connect(listener.address, authkey=KEY) as near:
                near.send_object(number)
            with storm.retry(listener.accept, CALL_TIMEOUT) as far:
                assert far.recv_object(CALL_TIMEOUT) == number
    assert storm.count


def test_a_storm_interrupts_no_finalizer_of_earlier_garbage():
    with Storm() as storm:
        assert not storm.retry(gc.isenabled)
        assert gc.isenabled()


def test_listen_leaves_its_address_free():
    addresses = [new_address() for _ in range(100)]
    with Storm(100e-6) as storm:
        for address in addresses:
            storm.retry(lambda: shmtransport.listen(f"{address}-{storm.count}")).close()  # noqa: B023
    gc.collect()
    assert storm.count > 20
    wait_until(
        lambda: not any(each[7:] in Path("/proc/net/unix").read_text() for each in addresses)
    )


def test_close_goes_on_where_it_stopped():
    with connected("tcp") as (near, far):
        with contextlib.suppress(TimeoutError):
            while True:
                near.send(bytes(10_000), 0.05)
        interrupt(near.close)
        with in_thread(near.close):
            for _ in range(near.stats.messages_sent):
                assert far.recv(CALL_TIMEOUT) == bytes(10_000)
            with pytest.raises(PeerClosedError):
                far.recv(CALL_TIMEOUT)


def test_shutdown_goes_on_where_it_stopped(transport):
    with formed_queue([transport]) as (writer, (reader,)):
        writer.enqueue(CLOG)
        interrupt(writer.shutdown)
        assert reader.dequeue(CALL_TIMEOUT) == CLOG
        writer.shutdown()
        with pytest.raises(PeerClosedError):
            reader.dequeue(CALL_TIMEOUT)


def test_an_enqueue_that_waits_is_never_delivered(transport):
    with formed_queue([transport], max_chunks=1) as (writer, (reader,)):
        writer.enqueue(CLOG)
        interrupt(writer.enqueue, "never")
        assert reader.dequeue(CALL_TIMEOUT) == CLOG
        writer.enqueue("next", CALL_TIMEOUT)
        assert reader.dequeue(CALL_TIMEOUT) == "next"


def test_clean_up_runs_to_its_end_however_often_it_is_interrupted():
    errors = [KeyboardInterrupt("third"), SystemExit(), KeyboardInterrupt("first")]

    def step():
        if errors:
            raise errors.pop()

    with pytest.raises(KeyboardInterrupt, match="first"):
        _native.complete(step)
    assert not errors


def test_store_calls_beside_another_thread(transport):
    done = threading.Event()

    def keep_asking():
        while not done.is_set():
            assert client.get("theirs") == b"b"

    with (
        Store("127.0.0.1", 0, None, True, transports=[transport]) as master,
        Store("127.0.0.1", master.port, timeout=CALL_TIMEOUT) as client,
    ):
        master.set("theirs", "b")
        with in_thread(keep_asking) as other, contextlib.ExitStack() as stack:
            stack.callback(done.set)
            storm = stack.enter_context(Storm(30e-6))
            for number in range(500):
                storm.retry(client.set, "ours", bytes(number * 20))
                assert storm.retry(client.get, "ours") == bytes(number * 20)
        other.result()
    assert storm.count > 20


@pytest.mark.parametrize("layout", ["posix", "sockets"])
def test_group_recv(layout):
    def receive():
        buffer = bytearray(2)
        receiver.recv(buffer, None if storm.count % 2 else 0)
        return buffer

    with (
        formed_group(LAYOUTS[layout][:2]) as (sender, receiver),
        in_thread(lambda: [sender.send(number.to_bytes(2), 1) for number in range(COUNT)]),
        Storm(10e-6) as storm,
    ):
        received = [int.from_bytes(storm.retry(receive)) for _ in range(COUNT)]
    assert received == [*range(COUNT)]
    assert storm.count > 20


def test_group_recv_in_place():
    def receive():
        receiver.recv(buffer, 0)
        return buffer

    def send_all():
        for number in range(200):
            sender.send(bytes([number]) * len(buffer), 1)
            sender.recv(bytearray(), 1)  # so that the next receive is already waiting

    buffer = bytearray(256 << 10)
    with (
        formed_group([0, 0]) as (sender, receiver),
        in_thread(send_all),
        Storm(100e-6) as storm,
    ):
        for number in range(200):
            assert storm.retry(receive) == bytes([number]) * len(buffer)
            receiver.send(b"", 0)


@pytest.mark.parametrize("is_behind_a_posted_send", [False, True])
def test_a_group_send_that_waits_is_never_delivered(monkeypatch, is_behind_a_posted_send):
    monkeypatch.setattr("shmtransport._group.p2p.router.MAX_UNEXPECTED_BYTES", 1)
    with formed_group([0, 0]) as (sender, receiver):
        sender.send(CLOG, 1)
        wait_until(lambda: receiver._state.router._unexpected_bytes[0])
        if is_behind_a_posted_send:
            Send(sender._state, CLOG, 1, 0, None).post()
        interrupt(sender.send, CLOG[:-1], 1)
        with in_thread(sender.send, b"next", 1):
            for _ in range(1 + is_behind_a_posted_send):
                receiver.recv(bytearray(CLOG))
            assert receiver.recv(bytearray(4)) == 0


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_collective_that_waits_fails_on_all_ranks(layout):
    with formed_group(layout) as groups:
        interrupt(groups[0].all_reduce, bytearray(1))
        if isinstance(groups[0]._collectives, HierarchicalCollectives):
            wait_until(lambda: all(group._state.router.first_failure() for group in groups[1:]))
        errors = outcomes(lambda group: group.all_reduce(bytearray(1)), groups)
    assert isinstance(errors[0], shmtransport.ClosedError)
    assert all(type(each) is PeerDiedError and "rank 0 " in str(each) for each in errors[1:])


@pytest.mark.parametrize("layout", ["posix", "sockets"])
def test_repeating_an_interrupted_collective_never_gives_a_wrong_sum(layout):
    def add_up(group, call):
        with pytest.raises((shmtransport.ClosedError, PeerDiedError)):  # noqa: PT012
            for step in range(1 << 30):
                call(group.all_reduce, numbers := bytearray([step % 100]))
                assert numbers[0] == step % 100 * 2

    for trial in range(1, 25):
        with (
            formed_group(LAYOUTS[layout][:2]) as (interrupted, other),
            in_thread(add_up, other, operator.call) as others,
            Storm(trial * 5e-6) as storm,
        ):
            add_up(interrupted, storm.retry)
        others.result()


def test_no_interrupt_leaves_a_lock_held():
    lock = RLock()

    def take_often():
        for _ in range(200):
            with lock:
                pass

    with Storm(10e-6) as storm:
        while storm.count < 1000:
            storm.retry(take_often)
    assert not lock._is_owned()


@pytest.mark.parametrize("transport", ["shm-memfd", "uds"])
def test_a_send_is_not_delivered_if_space_comes_just_after_ctrl_c(pipes, request):
    near, far = pipes
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupt_and_make_space(count):
        wait_until(lambda: sending)
        _thread.interrupt_main()  # unlike a real signal, this does not end the wait
        for _ in range(count):
            far.recv(CALL_TIMEOUT)

    def send_while(pool, count):
        pool.submit(interrupt_and_make_space, count)
        sending.append(True)
        near.send(b"late" * 250, CALL_TIMEOUT)
        time.sleep(0)  # Python runs the handler by now

    for _ in range(5):
        sending, sent_before = [], near.stats.messages_sent
        with contextlib.suppress(TimeoutError):
            while True:
                near.send(bytes(1000), 0)
        with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
            send_while(pool, near.stats.messages_sent - sent_before)
        assert not far.poll(0)
