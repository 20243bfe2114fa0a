import array
import contextlib
import copy
import mmap
import os
import pickle
import select
import selectors
import signal
import threading
import time

import pytest

import shmtransport
from shmharness.model import observe
from support import CALL_TIMEOUT, CLOG, KEY, connected, in_thread, listen, running, wait_until


def is_busy(call):
    try:
        call()
    except shmtransport.BusyError:
        return True
    except TimeoutError:
        pass
    return False


def persistently(call):
    """The test's own probing may hold the pipe for a moment."""
    while True:
        try:
            return call()
        except shmtransport.BusyError:
            pass


@pytest.mark.parametrize("size", [0, 1, 48, 49, 65535, 65536, 65537, 131072, 3_000_001])
def test_message_arrives_whole(pipes, size):
    near, far = pipes
    message = os.urandom(size)
    with in_thread(near.send, message) as sent:
        assert far.recv(CALL_TIMEOUT) == message
        sent.result()
    assert tuple(near.stats) == (1, size, 0, 0)
    assert tuple(far.stats) == (0, 0, 1, size)


@pytest.mark.parametrize("ring_bytes", [4096, None])
def test_message_too_large_for_the_cache_arrives_whole_at_any_alignment(ring_bytes):
    message, buffer = os.urandom((32 << 20) + 5), bytearray(33 << 20)
    with (
        connected("shm-memfd", ring_bytes=ring_bytes) as (near, far),
        in_thread(near.send, message),
    ):
        assert far.recv_into(memoryview(buffer)[3:], CALL_TIMEOUT) == len(message)
    assert buffer == bytes(3) + message + bytes((1 << 20) - 8)


def test_any_contiguous_buffer_will_do(pipes):
    near, far = pipes
    near.send(buffer=array.array("i", [1, 2, 3]), timeout=1)
    target = array.array("i", [0] * 4)
    assert far.recv_into(buffer=target, timeout=CALL_TIMEOUT) == 12
    assert target.tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda pipe: pipe.send("text"), TypeError),
        (lambda pipe: pipe.send(), TypeError),
        (lambda pipe: pipe.send(b"", 1, 2), TypeError),
        (lambda pipe: pipe.send(b"", 1, timeout=1), TypeError),
        (lambda pipe: pipe.recv(timout=1), TypeError),
        (lambda pipe: pipe.recv("soon"), TypeError),
        (lambda pipe: pipe.recv(float("nan")), ValueError),
        (lambda pipe: pipe.recv(-1), TimeoutError),
        (lambda pipe: pipe.recv_into(b"read-only"), BufferError),
        (lambda pipe: pipe.send(memoryview(b"abcd")[::2]), BufferError),
        (copy.copy, TypeError),
    ],
)
def test_bad_call_raises_and_harms_nothing(call, error):
    with connected("shm-memfd") as (near, far):
        with pytest.raises(error):
            call(near)
        near.send(b"still works", float("inf"))
        assert far.recv() == b"still works"


def test_both_directions_at_once(pipes):
    messages = [os.urandom(size * 3001) for size in range(100)]

    def channel(pipe):
        with in_thread(lambda: [pipe.send(message, CALL_TIMEOUT) for message in messages]) as sent:
            received = [pipe.recv(CALL_TIMEOUT) for _ in messages]
            sent.result()
        return received

    with in_thread(channel, pipes[0]) as other:
        assert channel(pipes[1]) == other.result() == messages


def test_receive_that_times_out_in_mid_message_loses_nothing(transport):
    sender = """
        pipe = shmtransport.connect(sys.argv[1], authkey=KEY)
        signal.signal(signal.SIGALRM, lambda *_: (print("paused"), input()))
        message = bytes(range(256)) * (1 << 17)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        pipe.send(message)
        pipe.close()
    """
    with listen(transport) as listener, running(sender, listener.address) as process:
        pipe = listener.accept(CALL_TIMEOUT)
        assert process.stdout.readline() == "paused\n"
        first, second = bytearray(32 << 20), bytearray(32 << 20)
        with pytest.raises(TimeoutError):
            pipe.recv_into(first, 0.1)
        assert any(first[:4096]), "the timeout was meant to come in mid-message"
        first[:] = bytes(len(first))
        print(file=process.stdin, flush=True)
        assert pipe.recv_into(second, CALL_TIMEOUT) == len(second)
        assert second == bytes(range(256)) * (1 << 17)


def test_length_of_an_abandoned_message_is_never_reported(pipes):
    near, far = pipes
    with pytest.raises(TimeoutError):
        near.send(CLOG, 0.02)
    assert not far.poll(0.02)
    with in_thread(near.send, b"next"):
        assert far.recv_into(bytearray(4), CALL_TIMEOUT) == 4


def test_too_small_a_buffer_loses_nothing(pipes):
    near, far = pipes
    near.send(b"12345")
    with pytest.raises(shmtransport.BufferTooSmallError) as caught:
        far.recv_into(bytearray(4))
    assert pickle.loads(pickle.dumps(caught.value)).needed == 5
    assert far.recv() == b"12345"


def test_the_lower_limit_of_the_two_ends_holds(transport):
    with connected(transport, max_message_bytes=10) as (near, far):
        with pytest.raises(shmtransport.MessageTooLargeError, match=r"11 bytes .* limit of 10"):
            near.send(bytes(11))
        near.send(bytes(10))
        assert far.recv() == bytes(10)


def test_second_receiver_is_refused_and_close_ends_the_wait(pipes):
    near, _ = pipes
    with in_thread(persistently, near.recv) as waiting:
        wait_until(lambda: is_busy(near.poll))
        near.close()
        with pytest.raises(shmtransport.ClosedError):
            waiting.result(CALL_TIMEOUT)


def test_close_ends_the_wait_of_a_send(pipes):
    near, far = pipes
    with in_thread(near.send, CLOG) as waiting:
        wait_until(near._progress)
        near.close()
        with pytest.raises(shmtransport.ClosedError):
            waiting.result(CALL_TIMEOUT)
    with pytest.raises(shmtransport.PeerClosedError):
        far.recv(CALL_TIMEOUT)


def test_closed_pipe_refuses_everything_but_close(pipes):
    near, _ = pipes
    near.close()
    near.close()
    for call in (near.recv, near.poll, near.fileno, near.recv_object, lambda: near.send(b"")):
        with pytest.raises(shmtransport.ClosedError):
            call()


@pytest.mark.parametrize("call", ["recv()", "send(bytes(32 << 20))", "poll(None)"])
def test_ctrl_c_ends_a_wait_and_the_pipe_goes_on(transport, call):
    source = f"""
        import threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pipe = shmtransport.connect(sys.argv[1], authkey=KEY)
        try:
            # That the timer's thread runs at all shows that the wait released the GIL.
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            pipe.{call}
        except KeyboardInterrupt:
            print("interrupted")
        pipe.send(b"after")
        pipe.close()
    """
    with listen(transport) as listener, running(source, listener.address) as process:
        assert process.stdout.readline() == "interrupted\n"
        assert listener.accept(CALL_TIMEOUT).recv(CALL_TIMEOUT) == b"after"


def test_signal_handler_may_close_the_pipe_that_it_interrupted(pipes):
    near, _ = pipes
    before = signal.signal(signal.SIGUSR1, lambda *_: near.close())
    try:
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        with pytest.raises(shmtransport.ClosedError):
            near.send(CLOG, CALL_TIMEOUT)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_timeout_is_not_cut_short(pipes):
    started = time.monotonic()
    with pytest.raises(TimeoutError, match=f"pid {os.getpid()} "):
        pipes[0].recv(0.08)
    assert time.monotonic() - started >= 0.08


def test_forked_child_can_neither_use_nor_harm_the_pipe(transport):
    source = """
        pipe = shmtransport.connect(sys.argv[1], authkey=KEY)
        pipe.fileno()
        if os.fork() == 0:
            for call in (pipe.recv, pipe.fileno, lambda: pipe.send(b"child")):
                try:
                    call()
                except shmtransport.ClosedError as error:
                    assert "forked" in str(error)
                else:
                    sys.exit(1)
            pipe.close()
            with shmtransport.connect(sys.argv[1], authkey=KEY) as own:
                own.send(b"own")
            sys.exit(0)
        pipe.send(b"child exited with %d" % os.wait()[1])
        pipe.close()
    """
    with listen(transport) as listener, running(source, listener.address):
        assert listener.accept(CALL_TIMEOUT).recv(CALL_TIMEOUT) == b"child exited with 0"
        assert listener.accept(CALL_TIMEOUT).recv(CALL_TIMEOUT) == b"own"


def test_selector_is_ready_exactly_while_there_is_something(pipes):
    near, far = pipes
    with selectors.DefaultSelector() as selector:
        selector.register(far, selectors.EVENT_READ)
        assert not selector.select(0)
        near.send(b"one")
        near.send(b"two")
        for message in (b"one", b"two"):
            assert selector.select(CALL_TIMEOUT)
            assert selector.select(0)
            assert far.recv(CALL_TIMEOUT) == message
        assert not selector.select(0)
        near.close()
        assert selector.select(CALL_TIMEOUT)
        with pytest.raises(shmtransport.PeerClosedError):
            far.recv(0)


def test_send_tells_a_close_from_a_death_and_keeps_unread_messages(pipes):
    near, far = pipes
    messages = [os.urandom(10_000) for _ in range(3)]
    for message in messages:
        near.send(message)
    near.close()
    with pytest.raises(shmtransport.PeerClosedError):
        far.send(CLOG, CALL_TIMEOUT)
    assert [far.recv(0) for _ in messages] == messages


def test_tcp_close_raises_if_it_may_lose_messages():
    with connected("tcp") as (near, _):
        wait_until(lambda: is_clogged(near))
        with pytest.raises(TimeoutError, match="may be lost"):
            near.close(0.05)


def is_clogged(pipe):
    try:
        for _ in range(100):
            pipe.send(bytes(50_000), 0.02)
    except TimeoutError:
        return True
    return False


def test_two_clogged_ends_can_both_close(pipes):
    for pipe in pipes:
        wait_until(lambda pipe=pipe: is_clogged(pipe))
    with in_thread(pipes[0].close, CALL_TIMEOUT) as other:
        assert pipes[1].close(CALL_TIMEOUT) is other.result() is None


def test_dropped_pipe_delivers_and_counts_as_dead(transport):
    with listen(transport) as listener:
        shmtransport.connect(listener.address, authkey=KEY).send(b"last words")
        pipe = listener.accept(CALL_TIMEOUT)
    assert pipe.recv(CALL_TIMEOUT) == b"last words"
    with pytest.raises(shmtransport.PeerDiedError):
        pipe.recv(CALL_TIMEOUT)


def test_closed_pipe_can_still_be_unregistered(pipes):
    with selectors.DefaultSelector() as selector:
        selector.register(pipes[0], selectors.EVENT_READ)
        pipes[0].close()
        selector.unregister(pipes[0])
        assert not selector.get_map()


@contextlib.contextmanager
def interrupted_in(call, transport):
    """Have a process wait in the call, and send it SIGINT."""
    source = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pipe, buffer = shmtransport.connect(sys.argv[1], authkey=KEY), bytearray(9)
        pipe.send(b"ready")
        try:
            pipe.{call}
        except KeyboardInterrupt:
            pipe.send(b"then " + pipe.recv())
        pipe.close()
    """
    with listen(transport) as listener, running(source, listener.address) as process:
        pipe = listener.accept(CALL_TIMEOUT)
        assert pipe.recv(CALL_TIMEOUT) == b"ready"
        wait_until(lambda: observe.is_asleep(process.pid))
        process.send_signal(signal.SIGINT)
        yield pipe


@pytest.mark.parametrize("call", ["recv()", "recv_into(buffer)"])
def test_ctrl_c_loses_no_message_that_comes_right_after_it(transport, call):
    with interrupted_in(call, transport) as pipe:
        pipe.send(b"message")
        assert pipe.recv(CALL_TIMEOUT) == b"then message"


def test_interrupted_send_is_not_delivered_though_space_is_freed_right_after(transport):
    with interrupted_in("send(bytes(8 << 20))", transport) as pipe:
        pipe.send(b"message")
        assert pipe.recv(CALL_TIMEOUT) == b"then message"


def test_message_too_large_to_hold_still_gives_its_size(transport):
    source = """
        import resource
        pipe = shmtransport.connect(sys.argv[1], authkey=KEY)
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        try:
            pipe.recv_into(bytearray(1))
        except shmtransport.BufferTooSmallError as error:
            print(error.needed)
        pipe.close()
    """
    with listen(transport) as listener, running(source, listener.address) as process:
        with pytest.raises(shmtransport.PeerClosedError):
            listener.accept(CALL_TIMEOUT).send(
                mmap.mmap(-1, 2 << 30, flags=mmap.MAP_PRIVATE), CALL_TIMEOUT
            )
        assert process.stdout.read() == f"{2 << 30}\n"


def test_the_descriptor_shows_each_message_that_poll_has_read_ahead(pipes):
    near, far = pipes
    far.fileno()
    for number in range(3):
        near.send(b"%d" % number)
        assert far.poll(CALL_TIMEOUT)
        assert select.select([far], [], [], 0)[0]
        assert far.recv(0) == b"%d" % number
        assert not far.poll(0)
