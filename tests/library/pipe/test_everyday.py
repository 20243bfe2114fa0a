"""What users of `multiprocessing` expect: threads that send, EOFError and iteration."""

import contextlib
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import shmtransport
from support import CALL_TIMEOUT, CLOG, ROOT, in_thread, run, wait_until


@contextlib.contextmanager
def clogged(pipe):
    """Hold the turn with a send that waits for the peer."""
    before = pipe._progress()
    with in_thread(pipe.send, CLOG, CALL_TIMEOUT) as sent:
        wait_until(lambda: pipe._progress() > before)
        yield sent


@pytest.mark.parametrize("size", [64, 4096, 150_000])
def test_threads_take_turns_and_each_keeps_its_order(pipes, size):
    near, far = pipes

    def send_all(thread):
        for number in range(50):
            near.send(bytes([thread, number]) * (size // 2), CALL_TIMEOUT)

    with ThreadPoolExecutor(4) as pool:
        sent = pool.map(send_all, range(4))
        messages = [far.recv(CALL_TIMEOUT) for _ in range(200)]
        list(sent)
    for thread in range(4):
        expected = [bytes([thread, number]) * (size // 2) for number in range(50)]
        assert [each for each in messages if each[0] == thread] == expected


def test_a_thread_that_never_stops_sending_does_not_keep_the_turn(pipes):
    near, far = pipes
    stop, large = threading.Event(), bytes(2 << 20)

    def flood():
        while not stop.is_set():
            near.send(large, CALL_TIMEOUT)
        near.send(b"", CALL_TIMEOUT)

    with in_thread(flood), in_thread(lambda: set(iter(far.recv, b""))) as received:
        wait_until(lambda: near.stats.messages_sent)
        try:
            near.send(b"mine", CALL_TIMEOUT)
        finally:
            stop.set()
        assert received.result() == {large, b"mine"}


@pytest.mark.parametrize("timeout", [0, 0.03])
def test_a_timeout_in_the_queue_harms_neither_message(pipes, timeout):
    near, far = pipes
    with clogged(near):
        with pytest.raises(TimeoutError, match="message of 4 bytes"):
            near.send(b"late", timeout)
        assert far.recv(CALL_TIMEOUT) == CLOG
    near.send(b"next")
    assert far.recv(CALL_TIMEOUT) == b"next"


def test_a_close_ends_the_send_and_those_that_wait(pipes):
    near, _ = pipes
    with clogged(near) as first, in_thread(near.send, b"x") as second:
        near._abort()
        for sent in (first, second):
            assert isinstance(sent.exception(CALL_TIMEOUT), shmtransport.ClosedError)


WAITING_FOR_A_TURN = """
    from support import CLOG, connected, in_thread, wait_until
    def when_waiting(handler):
        def on_signal(_, frame):
            if frame.f_code.co_name == "send":
                signal.setitimer(signal.ITIMER_REAL, 0)
                handler()
        signal.signal(signal.SIGALRM, on_signal)
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    def send(message):
        near.send(message)
    with connected("shm-memfd") as (near, far), in_thread(near.send, CLOG):
        wait_until(near._progress)
"""


def run_while_waiting(steps):
    return run(WAITING_FOR_A_TURN + steps, before=["env", f"PYTHONPATH={ROOT / 'tests'}"]).split()


def test_ctrl_c_in_the_queue_sends_nothing():
    steps = """
        when_waiting(lambda: signal.default_int_handler(signal.SIGINT, None))
        try:
            send(b"interrupted")
        except KeyboardInterrupt:
            assert far.recv() == CLOG
        send(b"next")
        print(far.recv().decode())
    """
    assert run_while_waiting(steps) == ["next"]


def test_a_handler_does_not_wait_behind_its_own_thread():
    steps = """
        when_waiting(lambda: (far.recv(), near.send(b"handler")))
        send(b"main")
        print(far.recv().decode(), far.recv().decode())
    """
    assert run_while_waiting(steps) == ["handler", "main"]


def test_a_child_that_is_forked_in_the_queue_does_not_wait():
    steps = """
        when_waiting(lambda: os.fork() and (print(os.wait()[1]), far.recv()))
        try:
            send(b"parent")
        except shmtransport.ClosedError:
            os._exit(0)
        print(far.recv().decode())
    """
    assert run_while_waiting(steps) == ["0", "parent"]


def test_a_handler_that_interrupts_a_send_is_refused(pipes):
    near, _ = pipes

    def interrupt():
        wait_until(near._progress)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, lambda *_: near.send(b"handler"))
    try:
        with in_thread(interrupt), pytest.raises(shmtransport.BusyError):
            near.send(CLOG, CALL_TIMEOUT)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_iteration_ends_at_a_close(pipes):
    near, far = pipes
    for message in (b"a", b"", b"b"):
        near.send(message)
    assert not near.closed
    near.close()
    assert list(far) == [b"a", b"", b"b"]
    assert (near.closed, far.closed) == (True, False)
    for receive in (far.recv, far.recv_object):
        with pytest.raises(EOFError) as raised:
            receive()
        assert type(pickle.loads(pickle.dumps(raised.value))) is shmtransport.PeerClosedError


def test_iteration_raises_after_a_death(pipes):
    near, far = pipes
    near.send(b"a")
    near._abort()
    assert next(far) == b"a"
    with pytest.raises(shmtransport.PeerDiedError) as raised:
        list(far)
    assert not isinstance(raised.value, EOFError)


@pytest.mark.parametrize("message", [b"", b"\x80\x05N"])
def test_a_pickle_that_is_cut_short_is_not_the_end_of_the_pipe(pipes, message):
    near, far = pipes
    near.send(message)
    with pytest.raises(pickle.UnpicklingError):
        far.recv_object(CALL_TIMEOUT)
