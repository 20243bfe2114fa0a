"""When a poller keeps a ring active, when it parks it, and how much it takes at a time."""

import contextlib
import errno
import gc
import os
import threading

import pytest

from shmtransport._native import Poller, mapped_bytes
from support import wait_until
from support.intercept import calls_to, failing_with, intercepted
from support.native import ProblemError, raises, rings, streams

US, MS = 10**3, 10**6


@pytest.fixture
def poller(clock):
    poller = Poller()
    yield poller
    poller.close()


def watched(poller, pair=rings):
    near, far = pair()
    poller.watch(far, True, False)
    return near, far


def is_parked(near, far):
    """Only for a parked ring does the sender make a system call."""
    wakeups = calls_to("send", near.send, b"")
    far.recv()
    return wakeups == 1


def test_a_ring_is_parked_after_200_microseconds_of_quiet(clock, poller):
    (near, far), clock.tick = watched(poller), 0
    near.send(b"")
    assert poller.sweep() == [(far, b"")]
    clock.now += 200 * US
    assert poller.sweep() == []
    assert not is_parked(near, far)
    clock.now += 1
    assert poller.sweep() == []
    assert is_parked(near, far)


def test_a_busy_ring_keeps_a_quiet_one_active_for_as_long(clock, poller):
    (busy, busy_end), (near, far), clock.tick = watched(poller), watched(poller), 0
    busy.send(b"")
    near.send(b"")
    assert len(poller.wait(0)) == 2
    far.recv()
    for pause, parked in ((200 * US, False), (1, True)):
        clock.now += pause
        assert poller.wait(0) == [busy_end]
        assert is_parked(near, far) == parked


def test_busy_rings_let_epoll_be_checked_every_20_microseconds(clock, poller):
    (busy, ring), (near, far), clock.tick = watched(poller), watched(poller, streams), 0
    busy.send(b"")
    assert calls_to("epoll_wait", poller.wait, 0) == 1
    near.send(b"")
    clock.now += 20 * US
    assert poller.wait(0) == [ring]
    clock.now += 1
    assert set(poller.wait(0)) == {ring, far}
    far.recv()
    assert poller.wait(0) == [ring]


def make_active(poller):
    near, far = watched(poller)
    near.send(b"")
    assert poller.gather(0) == [(far, b"")]
    return near, far


def test_a_wait_spins_with_the_gil_then_yields_and_then_sleeps(clock, poller):
    (near, far), (other, stream) = make_active(poller), watched(poller, streams)
    readings = iter(range(99))
    clock.on_reading = lambda: next(readings) == 1 and near.send(b"spun for")
    assert calls_to("PyEval_SaveThread", poller.wait, 1) == 0
    assert far.recv(0) == b"spun for"
    clock.on_reading = object
    for sender, receiver in ((near, far), (other, stream)):
        clock.on_yield, clock.yields = lambda sender=sender: sender.send(b"yielded for"), 0
        assert poller.gather(1) == [(receiver, b"yielded for")]
        assert (clock.yields, clock.sleeps) == (1, [])
    clock.on_yield, clock.on_sleep = object, lambda: near.send(b"slept for")
    assert poller.gather(1) == [(far, b"slept for")]
    assert len(clock.sleeps) == 1
    far._abort()  # which would wait for ever if the poller still counted as a user
    assert poller.wait(0) == [far]
    assert len(clock.sleeps) == 1


@pytest.mark.parametrize("waiter", ["poller", "receive"])
def test_a_close_waits_for_a_thread_that_is_looking_at_the_ring(clock, poller, waiter):
    _near, far = make_active(poller)
    closer = threading.Thread(target=far._abort)
    mapped, seen = mapped_bytes(), []

    def close_meanwhile():
        if not seen:
            closer.start()
            wait_until(far._is_closed)
            seen.append(mapped_bytes())

    clock.on_yield = close_meanwhile
    with contextlib.suppress(ProblemError):
        poller.wait(0.001) if waiter == "poller" else far.recv(0.001)
    closer.join()
    assert seen == [mapped]
    assert mapped_bytes() < mapped


@pytest.mark.parametrize(
    ("timeout", "milliseconds"),
    [(0.0025, 3), (1e-9, 1), (0.003, 3), (0.003000001, 4), (None, 2**31 - 1), (1e7, 2**31 - 1)],
)
def test_a_sleep_is_rounded_up_to_milliseconds(clock, poller, timeout, milliseconds):
    clock.tick = 0
    if milliseconds > 4:
        clock.on_sleep = poller.wake
    assert calls_to("epoll_wait", poller.wait, timeout) == 1
    assert clock.sleeps == [milliseconds * MS]


@pytest.mark.parametrize("tick", [0, 1, 5 * MS])
def test_a_wait_whose_deadline_has_passed_does_not_sleep(clock, poller, tick):
    clock.tick = tick
    assert (poller.wait(0), clock.sleeps) == ([], [])


def test_a_signal_or_one_wake_ends_one_wait(clock, poller):
    with intercepted("epoll_wait", failing_with(errno.EINTR)) as waits:
        assert (poller.wait(1), waits.calls) == ([], 1)
    poller.wake()
    poller.wake()
    for is_woken in (True, False):
        began = clock.now
        assert poller.wait(1) == []
        assert (clock.now - began < MS) == is_woken


def test_epoll_changes_only_when_the_interests_do(clock, poller):
    (near, far), clock.tick = streams(), 0  # later, an event from before a change could show
    for writing, changes in ((False, 2), (False, 0), (True, 1), (True, 0), (False, 1)):
        with intercepted("epoll_ctl") as calls:
            poller.watch(far, True, writing)
            assert poller.wait(0) == [far] * writing
            assert calls.calls == changes
    poller.watch(far, False, True)
    near.send(b"not asked for")
    assert poller.gather(0) == [(far, None)]


def test_a_message_that_was_read_ahead_counts_only_for_a_reader(poller):
    near, far = watched(poller)
    near.send(b"held")
    assert far.poll()
    poller.watch(far, False, False)
    assert poller.wait(0) == []
    poller.watch(far, True, False)
    assert poller.gather(0) == [(far, b"held")]


def test_a_pipe_that_cannot_be_parked_stays_active_and_one_that_cannot_be_added_is_not_kept(poller):
    near, far = watched(poller, streams)
    with intercepted("epoll_ctl", failing_with(errno.ENOSPC)):
        assert poller.wait(0) == [far]
        with pytest.raises(OSError, match="No space"):
            poller.watch(near, True, False)
    poller.watch(near, True, False)
    far.send(b"")
    assert poller.wait(0) == [near]


@pytest.mark.parametrize("failing", ["epoll_create1", "eventfd", "epoll_ctl"])
def test_a_poller_that_cannot_start_keeps_no_descriptor(failing):
    before = os.listdir("/proc/self/fd")
    with intercepted(failing, failing_with(errno.EMFILE)), pytest.raises(OSError, match="open fi"):
        Poller()
    assert set(os.listdir("/proc/self/fd")) == set(before)


def test_a_forgotten_pipe_is_left_alone_wherever_it_was(poller):
    pairs = [watched(poller, pair) for pair in (rings, rings, streams, rings)]
    for near, _ in pairs:
        near.send(b"")
    for _, far in pairs[1:3] * 2:
        poller.forget(far)
    assert poller.sweep() == [(pairs[0][1], b""), (pairs[3][1], b"")]
    pairs[0][1]._abort()
    assert calls_to("epoll_ctl", poller.forget, pairs[0][1]) == 0
    with raises("closed"):
        poller.watch(pairs[0][1], True, False)


def test_a_poller_is_for_one_thread_and_can_be_closed_twice(clock, poller):
    (near, far), refused = watched(poller), []

    def use_from_elsewhere():
        for call in (poller.close, poller.sweep, lambda: poller.forget(far)):
            try:
                call()
            except ValueError:
                refused.append(call)

    clock.on_sleep = use_from_elsewhere
    poller.wait(0.001)
    near._abort()
    far._failure = lambda *_: use_from_elsewhere() or ProblemError()
    poller.sweep()
    assert len(refused) == 6
    descriptors = len(os.listdir("/proc/self/fd"))
    poller.close()
    assert len(os.listdir("/proc/self/fd")) == descriptors - 2
    assert calls_to("eventfd_write", poller.wake) == 0
    with pytest.raises(ValueError, match="closed"):
        poller.watch(far, True, False)


@pytest.mark.parametrize(
    ("sizes", "taken"),
    [([0] * 1025, 1024), ([1 << 20] * 3, 2), ([9, (1 << 20) - 1, 1, 9], 3), ([1, 2], 2)],
)
def test_a_batch_ends_at_1024_messages_or_a_mebibyte_after_the_first(poller, sizes, taken):
    near, _far = watched(poller, lambda: rings(4 << 20))
    for size in sizes:
        near.send(bytes(size))
    assert [len(message) for _, message in poller.sweep()] == sizes[:taken]
    assert len(poller.sweep()) == len(sizes) - taken


def test_a_sweep_keeps_the_gil_and_leaves_half_a_message_for_later(poller):
    near, far = watched(poller, lambda: rings(4096))
    near.send(b"whole")
    assert calls_to("PyEval_SaveThread", poller.sweep) == 0
    assert not near._offer((bytes(5000),), 0)
    assert poller.sweep() == []
    assert near._offer((bytes(5000),), 0)
    assert poller.sweep() == [(far, bytes(5000))]


@pytest.mark.parametrize(("ready", "calls"), [(255, 1), (256, 2), (300, 2)])
def test_a_sweep_finds_more_pipes_than_one_epoll_call_returns(poller, ready, calls):
    pairs = [watched(poller, streams) for _ in range(300)]
    assert poller.sweep() == []
    for near, _ in pairs[:ready]:
        near.send(b"")
    with intercepted("epoll_wait") as waits:
        assert (len(poller.sweep()), waits.calls) == (ready, calls)


def test_a_wake_takes_no_pipes_place_in_a_sweep(poller):
    pairs = [watched(poller, streams) for _ in range(256)]
    assert poller.sweep() == []
    poller.wake()
    for near, _ in pairs:
        near.send(b"")
    assert len(poller.sweep()) == 256


def test_after_four_long_waits_it_sleeps_without_yielding_until_a_wait_is_short(clock, poller):
    (near, far), yielded = make_active(poller), []

    def send_after(pause):
        clock.now += pause
        near.send(b"")

    for pause in [MS] * 5 + [0, 0]:
        clock.on_sleep, clock.yields = lambda pause=pause: send_after(pause), 0
        assert poller.gather(1) == [(far, b"")]
        yielded.append(clock.yields > 0)
    assert yielded == [True] * 4 + [False, False, True]


def test_a_batch_of_messages_is_not_work_for_the_collector(poller):
    near, _far = watched(poller)
    near.send(b"")
    assert [gc.is_tracked(event) for event in poller.sweep()] == [False]
