"""Large messages that go straight into their receive's buffer. The test plays rank 1."""

import tracemalloc

import pytest

from shmtransport import BusyError, MismatchError, PeerDiedError
from shmtransport._group.p2p import router
from shmtransport._group.p2p.in_place import Announcement
from shmtransport._group.send_recv import Receive, Send
from shmtransport._os.tasks import Task
from support.routers import USER, frame

SIZE, ANNOUNCEMENT = 256 << 10, 4
DTYPE = b"uint8".ljust(16, b"\0")
A, B = b"a" * SIZE, b"b" * SIZE


def announcement(size=SIZE, tag=0):
    return frame(ANNOUNCEMENT, tag, DTYPE + size.to_bytes(8, "little"))


def arrive(ranks, *frames):
    """Deliver the frames, and return whether the router took a buffer for any large one."""
    for each in frames:
        ranks.peers[1].send(each, 0)
    tracemalloc.start()
    ranks.run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak >= SIZE


def post(state, size=SIZE, source=1, tag=0, dtype=None):
    task = Task()
    task.buffer = bytearray(size)
    task.cancel = Receive(state, task.buffer, source, tag, dtype).post(task)
    return task


def receive(state, timeout=0, size=SIZE):
    Receive(state, buffer := bytearray(size), 1, 0, None).run(timeout)
    return buffer


def once(fake_time, action):
    def act():
        fake_time.on_sleep = lambda: None
        action()

    fake_time.on_sleep = act


def test_only_a_large_message_on_a_ring_is_announced(ranks, state):
    for size in (SIZE - 1, SIZE):
        Send(state, bytes(size), 1, 7, None).run()
    ranks.pipes[1]._ring_bytes = None
    Send(state, A, 1, 7, None).run()
    assert [ranks.peers[1].recv(0) for _ in range(4)] == [
        frame(USER, 7, DTYPE + bytes(SIZE - 1)),
        announcement(tag=7),
        bytes(SIZE),
        frame(USER, 7, DTYPE + A),
    ]


def test_an_abandoned_send_is_withdrawn_once_before_the_next(ranks, state):
    state.timeout = 0
    with pytest.raises(TimeoutError):
        Send(state, bytes(5 << 20), 1, 0, None).run()
    assert (ranks.peers[1].recv(0), ranks.peers[1].poll(0)) == (announcement(5 << 20), False)
    while ranks.pipes[1].stats.messages_sent < 4:
        ranks.peers[1].poll(0)
        Send(state, b"x", 1, 0, None).run()
    assert [ranks.peers[1].recv(0) for _ in range(3)] == [b"", *[frame(USER, 0, DTYPE + b"x")] * 2]


def test_a_signal_handler_cannot_send_between_an_announcement_and_its_data(ranks, state):
    ranks.pipes[1]._send_parts = lambda *_: Send(state, b"x", 1, 0, None).run()
    with pytest.raises(BusyError):
        Send(state, A, 1, 0, None).run()
    del ranks.pipes[1]._send_parts
    Send(state, b"y", 1, 0, None).run()
    assert [ranks.peers[1].recv(0) for _ in range(2)] == [b"", frame(USER, 0, DTYPE + b"y")]


def test_posted_receives_are_filled_in_order_without_the_heap(ranks, state):
    cancelled, first, second = post(state), post(state), post(state)
    assert cancelled.cancel()
    assert not arrive(ranks, announcement(), A, announcement(), B)
    assert (cancelled.buffer, first.buffer, second.buffer) == (bytes(SIZE), A, B)
    assert (first.result(), second.result(), first.cancel()) == (1, 1, False)


def test_a_blocking_receive_takes_one_message_without_the_heap(ranks, state, fake_time):
    used_heap = []

    def two_arrive():
        used_heap.extend(arrive(ranks, announcement(), each) for each in (A, B))

    once(fake_time, two_arrive)
    assert (receive(state, 1), receive(state), used_heap) == (A, B, [False, True])
    assert ranks.router._unexpected_bytes == [0, 0, 0]


def test_a_receive_that_is_a_little_late_is_waited_for(ranks, state, fake_time):
    assert arrive(ranks, announcement(), A)
    assert fake_time.elapsed == pytest.approx(SIZE / 4e9, abs=1e-6)
    assert receive(state) == A

    task, buffer = Task(), bytearray(SIZE)
    once(fake_time, lambda: Receive(state, buffer, 1, 0, None).post(task))
    assert not arrive(ranks, announcement(), A)
    assert (task.result(), buffer) == (1, A)
    assert Announcement(0, DTYPE, 1 << 30).grace_seconds == 0.002


def test_an_interrupted_receive_gives_its_message_to_the_next(ranks, state, fake_time):
    def arrive_and_interrupt():
        arrive(ranks, announcement(), A, announcement(), B)
        raise KeyboardInterrupt

    once(fake_time, arrive_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        Receive(state, buffer := bytearray(SIZE), 1, 0, None).run(1)
    buffer[:] = bytes(SIZE)
    assert (receive(state), receive(state), ranks.router._awaited) == (A, B, {})


@pytest.mark.parametrize("step", ["_posted.oldest", "_unexpected.put", "changed.notify"])
def test_a_second_interrupt_neither_loses_nor_repeats_that_message(ranks, state, fake_time, step):
    part, method = step.split(".")
    owner = getattr(ranks.router, part)
    original = getattr(owner, method)

    def interrupt_once(*_, **__):
        setattr(owner, method, original)
        raise KeyboardInterrupt

    def arrive_and_interrupt():
        arrive(ranks, announcement(), A)
        setattr(owner, method, interrupt_once)
        raise KeyboardInterrupt

    once(fake_time, arrive_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        receive(state, 1)
    assert (receive(state), bool(ranks.router._unexpected)) == (A, False)
    assert ranks.router._unexpected_bytes == [0, 0, 0]


def test_a_receive_that_has_timed_out_is_not_taken_for_the_next(
    ranks, state, fake_time, monkeypatch
):
    """The router's thread finds the first receive, and goes on only during the second."""
    monkeypatch.setattr(router, "id", lambda _: 1, raising=False)  # addresses are reused
    found, first = [], bytearray(SIZE)
    once(fake_time, lambda: found.append(ranks.router._next_receive((USER, 0, 1))))
    with pytest.raises(TimeoutError):
        Receive(state, first, 1, 0, None).run(1)
    monkeypatch.setattr(ranks.router, "_next_receive", lambda _: found[0])
    once(fake_time, lambda: arrive(ranks, announcement(), A))
    assert (receive(state, 1), any(first)) == (A, False)


def test_a_receive_that_is_cancelled_at_the_last_moment_is_not_written(ranks, state, monkeypatch):
    task, find = post(state), ranks.router._next_receive
    monkeypatch.setattr(ranks.router, "_next_receive", lambda key: [find(key), task.cancel()][0])
    assert arrive(ranks, announcement(), A)
    assert (task.done, task.buffer, receive(state)) == (False, bytes(SIZE), A)


@pytest.mark.parametrize("wrong", [{"size": SIZE + 1}, {"size": 1}, {"dtype": "int8"}])
def test_a_mismatch_leaves_the_buffer_as_it_was(ranks, state, wrong):
    task = post(state, **wrong)
    arrive(ranks, announcement(), A)
    assert (type(task.error), any(task.buffer)) == (MismatchError, False)


def test_an_older_receive_from_any_rank_comes_first(ranks, state):
    from_any, from_one = post(state, source=None), post(state)
    arrive(ranks, announcement(), A, announcement(), B)
    assert (from_any.buffer, from_one.buffer) == (A, B)


def test_a_withdrawn_announcement_delivers_nothing(ranks, state):
    task, as_large = post(state), frame(USER, 9, DTYPE + A[32:])
    arrive(ranks, announcement(), b"", as_large, b"")
    assert (task.done, len(as_large)) == (False, SIZE)
    assert post(state, SIZE - 32, tag=9).buffer == A[32:]


def test_a_send_that_is_abandoned_during_the_read_leaves_the_receive_open(ranks, state):
    task = post(state)
    arrive(ranks, announcement())
    ranks.peers[1].send(b"")
    ranks.pipes[1]._peek = lambda: vars(ranks.pipes[1]).pop("_peek") and SIZE
    ranks.run()
    assert (task.done, ranks.router._announced_by) == (False, {})
    assert not arrive(ranks, announcement(), A)
    assert task.buffer == A


@pytest.mark.parametrize("ending", ["finishes", "abandons", "dies"])
def test_a_sender_that_stalls_holds_up_no_other_rank(ranks, state, ending):
    long, peer = b"c" * (5 << 20), ranks.peers[1]
    task = post(state, len(long))
    timeouts, read = [], ranks.pipes[1].recv_into
    ranks.pipes[1].recv_into = lambda buffer, timeout: timeouts.append(timeout) or read(buffer, 0)
    peer.send(announcement(len(long)))
    if ending == "abandons":
        with pytest.raises(TimeoutError):
            peer.send(bytes(len(long)), 0)
    else:
        assert not peer._offer((long,), 0)
    assert ranks.arrives(2)
    assert (task.done, timeouts) == (False, [pytest.approx(0.02 + len(long) / 5e8)])
    if ending == "dies":
        ranks.ends(1, "dies")
        assert type(task.error) is PeerDiedError
        return
    if ending != "finishes":
        arrive(ranks, b"", announcement(len(long)))
    while not peer._offer((long,), 0):
        ranks.run()
    ranks.run()
    assert (task.result(), task.buffer) == (1, long)
