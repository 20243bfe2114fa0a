import asyncio
import contextlib
import select

import pytest

from shmtransport import ClosedError, PeerClosedError, aio, connect
from shmtransport._native import POOL_SEGMENTS, Poller
from support import KEY, connected, listen
from wakeups.poll_free.threads import FUTEX_MOMENTS, SELECTOR_MOMENTS, settle, start, woken

LARGE = bytes(1 << 20)  # more than the ring or a unix socket holds


def on_ring_and_socket(moments):
    cases = [*(("shm-memfd", moment) for moment in moments), ("uds", "asleep")]
    return pytest.mark.parametrize(("transport", "moment"), cases)


blocking, selecting = on_ring_and_socket(FUTEX_MOMENTS), on_ring_and_socket(SELECTOR_MOMENTS)


@pytest.fixture
def pipes(transport):
    with connected(transport, ring_bytes=64 << 10) as ends:
        yield ends


@pytest.fixture
def poller():
    with contextlib.closing(Poller()) as poller:
        yield poller


@blocking
def test_data_wakes_a_receiver(pipes, moment):
    near, far = pipes
    for message in (b"first", b"second"):  # each sleep needs a request of its own
        assert woken(far.recv, lambda sent=message: near.send(sent), moment) == message


@pytest.mark.parametrize("transport", ["shm-memfd"])
@pytest.mark.parametrize("moment", ["asleep", "before-sleep"])
def test_the_end_of_a_send_wakes_the_next_sender(pipes, moment):
    near, far = pipes
    start(lambda: near.send(LARGE))
    settle()
    woken(lambda: near.send(b"next"), far.recv, moment)
    assert far.recv() == b"next"


@pytest.mark.parametrize("transport", ["shm-memfd"])
@pytest.mark.parametrize("moment", ["asleep", "before-request", "before-sleep"])
def test_a_receive_wakes_a_sender_whose_pool_is_unread(pipes, moment):
    near, far = pipes

    def send_in_place():
        with near.reserve(len(LARGE)):
            pass

    for _ in range(POOL_SEGMENTS):
        send_in_place()
    woken(send_in_place, lambda: [far.recv() for _ in range(POOL_SEGMENTS)], moment)
    assert near.copies.sent == 0


@blocking
def test_space_wakes_a_sender(pipes, moment):
    near, far = pipes
    woken(lambda: near.send(LARGE), far.recv, moment)
    assert far.stats.bytes_received == len(LARGE)


@blocking
def test_a_close_wakes_a_receiver(pipes, moment):
    near, far = pipes
    with pytest.raises(PeerClosedError):
        woken(far.recv, near.close, moment)


@blocking
def test_a_close_wakes_a_sender(pipes, moment):
    near, far = pipes
    with pytest.raises(PeerClosedError):
        woken(lambda: near.send(LARGE), far.close, moment)


def select_and_receive(pipe):
    while not (select.select([pipe], [], [])[0] and pipe.poll(0)):
        pass
    return pipe.recv(0)


@selecting
def test_data_wakes_a_selector(pipes, moment):
    near, far = pipes
    assert woken(lambda: select_and_receive(far), lambda: near.send(b"1"), moment) == b"1"
    assert woken(lambda: select_and_receive(far), lambda: near.send(b"2")) == b"2"


@on_ring_and_socket(["asleep"])
def test_a_close_wakes_a_selector(pipes, moment):
    near, far = pipes
    with pytest.raises(PeerClosedError):
        woken(lambda: select_and_receive(far), near.close, moment)


@pytest.mark.parametrize("transport", ["shm-memfd", "uds"])
def test_a_selector_sees_messages_that_came_before_it(pipes):
    near, far = pipes
    near.send(b"1")
    near.send(b"2")
    assert far.poll(None)  # takes the first out of the ring or the socket
    assert [select_and_receive(far), select_and_receive(far)] == [b"1", b"2"]


@selecting
def test_data_wakes_a_poller(pipes, poller, moment):
    near, far = pipes
    poller.watch(far, True, False)
    assert woken(lambda: poller.gather(None), lambda: near.send(b"1"), moment) == [(far, b"1")]


@selecting
def test_space_wakes_a_poller(pipes, poller, moment):
    near, far = pipes
    poller.watch(near, False, True)

    def send():
        while not near._offer((LARGE,), 0):
            poller.wait(None)

    woken(send, far.recv, moment)
    assert far.stats.bytes_received == len(LARGE)


def test_another_thread_wakes_a_poller(poller):
    assert woken(lambda: poller.wait(None), poller.wake) == []


def test_a_client_wakes_accept():
    with listen("shm-memfd") as listener, contextlib.ExitStack() as stack:

        def arrive():
            stack.enter_context(connect(listener.address, authkey=KEY))

        with woken(listener.accept, arrive) as pipe:
            assert pipe.transport == "shm-memfd"


def test_a_close_wakes_accept():
    with listen("shm-memfd") as listener, pytest.raises(ClosedError):
        woken(listener.accept, listener.close)


def test_a_client_wakes_a_selector_of_the_listener():
    with listen("shm-memfd") as listener, contextlib.ExitStack() as stack:
        woken(
            lambda: select.select([listener], [], []),
            lambda: stack.enter_context(connect(listener.address, authkey=KEY)),
        )
        listener.accept(0).close()


@selecting
def test_data_wakes_a_task(pipes, moment):
    near, far = pipes
    assert woken(lambda: asyncio.run(aio.Pipe(far).recv()), lambda: near.send(b"1"), moment) == b"1"


@selecting
def test_space_wakes_a_task(pipes, moment):
    near, far = pipes
    woken(lambda: asyncio.run(aio.Pipe(near).send(LARGE)), far.recv, moment)
    assert far.stats.bytes_received == len(LARGE)
