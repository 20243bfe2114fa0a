"""Rank 0's router, whose thread the test runs. The test plays ranks 1 and 2."""

import os
from unittest import mock

import pytest

from shmtransport import (
    BusyError,
    ClosedError,
    MismatchError,
    PeerClosedError,
    PeerDiedError,
    ProtocolError,
)
from shmtransport._group.p2p import router
from shmtransport._group.p2p.matching import MatchQueue
from shmtransport._group.p2p.router import Router
from shmtransport._group.send_recv import Receive, Send
from shmtransport._options import Deadline
from shmtransport._os import tasks
from shmtransport._os.unwinding import Ending
from support.fakes import HeldThreads, pipe_pair
from support.routers import ABORT, ENVELOPE, LEFT_OPEN, MIB, OVERHEAD, USER, content, frame


def test_a_message_goes_to_the_oldest_open_receive_or_is_kept(ranks):
    (cancelled, entry), (from_any, _), (from_one, _) = map(ranks.post, (1, None, 1))
    assert (entry.take(), entry.take()) == (True, False)
    for text in (b"a", b"b", b"c", b"d"):
        ranks.peers[1].send(frame(USER, 0, text))
    ranks.run()
    assert (cancelled.done, from_any.result(), from_one.result()) == (False, b"a", b"b")
    assert ranks.router.changed.notify.call_count == 4
    task, entry = ranks.post(None)
    assert (task.result(), entry, ranks.receive(2), ranks.receive(1)) == (b"c", None, None, b"d")
    assert ranks.router._unexpected_bytes == [0, 0, 0]
    assert (ranks.router._awaited, set(ranks.waits)) == ({}, {None})


def test_a_message_that_another_thread_takes_first_is_not_taken_twice(ranks):
    for text in (b"a", b"b", b"c", b"d"):
        ranks.router.send(0, USER, 0, Deadline(0), text, b"!")

    def race(message):
        if content(message) in (b"a!", b"b!"):
            ranks.receive(0)
        if content(message) != b"a!":
            raise MismatchError(content(message))

    with pytest.raises(MismatchError, match="c!"):
        ranks.router.receive((USER, 0, 0), race, Deadline(0))
    assert ranks.receive(0) == b"d!"


@pytest.mark.parametrize(
    ("one", "two", "from_one", "from_any"),
    [
        ("closes", None, PeerClosedError, None),
        ("exits", None, PeerDiedError, None),
        ("dies", None, PeerDiedError, PeerDiedError),
        ("closes", "closes", PeerClosedError, PeerClosedError),
        ("closes", "exits", PeerClosedError, PeerDiedError),
        (None, "dies", None, PeerDiedError),
    ],
)
def test_a_receive_fails_once_no_message_can_come(ranks, one, two, from_one, from_any):
    earlier = [ranks.post(source)[0] for source in (1, None, 1)]
    ranks.ends(1, one)
    ranks.ends(2, two)
    later = [ranks.post(source)[0] for source in (1, None, 1)]
    for each in (earlier, later):
        assert [task.error and type(task.error) for task in each] == [from_one, from_any, from_one]
    if from_any:
        with pytest.raises(from_any):
            ranks.receive(None)
    assert ranks.router.changed.notify.call_count == bool(one) + bool(two)
    assert bool(ranks.router.first_failure([1])) == (one == "dies")
    assert ranks._poller.wait(0) == []


def test_a_lone_rank_has_no_thread_and_may_wait_for_itself(monkeypatch):
    threads, alone = HeldThreads(monkeypatch, router), Router(0, {}, ["zero"])
    assert (threads, alone.is_shared(0), alone.is_closed) == ([], True, False)
    assert alone.receive((USER, 0, None), content, Deadline(0)) is None
    alone.close(Ending.FINISHED, Deadline(0))
    pair = Router(0, {1: (pipes := pipe_pair(None))[0]}, ["zero", "one"])
    assert not pair.is_shared(1)
    pipes[1].close()
    pair._on_disconnect(1, PeerClosedError())
    with pytest.raises(PeerClosedError):
        pair.receive((USER, 0, None), content, Deadline(0))
    pair.close(Ending.FINISHED, Deadline(0))


@pytest.mark.parametrize(
    ("cause", "tag", "own", "theirs"),
    [
        (PeerDiedError("why"), 0, PeerDiedError, PeerDiedError),
        (PeerClosedError("why"), 1, PeerClosedError, PeerClosedError),
        (TimeoutError("why"), 2, TimeoutError, TimeoutError),
        (ProtocolError("why"), 3, ProtocolError, ProtocolError),
        (KeyError("why"), 0, ClosedError, PeerDiedError),
    ],
)
def test_an_abort_tells_the_others_its_cause(ranks, cause, tag, own, theirs):
    text = "zero gave up: KeyError('why')" if own is ClosedError else "why"
    ranks.peers[1].send(frame(ABORT, tag + 4, text.encode()))
    ranks.run()
    with pytest.raises(theirs) as caught:
        ranks.receive(1)
    assert str(caught.value) == text
    ranks.peers[1]._abort()
    ranks.router.abort(cause)
    assert ranks.peers[2].recv(0) == frame(ABORT, tag, text.encode())
    for call in (ranks.receive, ranks.post, lambda to: ranks.router.send(to, 0, 0, Deadline(0))):
        with pytest.raises(own, match="why"):
            call(2)


@pytest.mark.parametrize("error", [BusyError, TimeoutError])
def test_a_rank_that_cannot_be_told_is_cut_off(ranks, error):
    ranks.pipes[1]._send_parts = mock.Mock(side_effect=error)
    ranks.router.abort(KeyError())
    with pytest.raises(PeerDiedError):
        ranks.peers[1].recv(0)


def test_a_send_to_a_rank_that_is_gone_waits_a_second_for_its_last_words(ranks, fake_time):
    for peer in (1, 2):
        ranks.peers[peer].send(frame(ABORT, 2, b"it was another"))
        ranks.peers[peer]._abort()
    with pytest.raises(PeerDiedError):
        ranks.router.send(1, USER, 0, Deadline(0))
    fake_time.on_sleep = ranks.run
    with pytest.raises(TimeoutError, match="it was another"):
        ranks.router.send(2, USER, 0, Deadline(0))
    assert fake_time.elapsed == 1


def test_half_a_message_holds_up_no_other_rank(ranks):
    long = frame(USER, 0, bytes(5 * MIB))
    assert not ranks.peers[1]._offer((long,), 0)
    assert ranks.arrives(2)
    assert ranks.peers[1]._offer((long,), 0)
    ranks.run()
    assert len(ranks.receive(1)) == 5 * MIB


def test_a_frame_needs_its_whole_envelope(ranks):
    ranks.peers[1].send(bytes(ENVELOPE - 1))
    ranks.run()
    with pytest.raises(ProtocolError, match="one sent a message with no envelope"):
        ranks.receive(1)


@pytest.mark.parametrize("relief", ["take", "post", "post for any", "wait", "die"])
def test_a_rank_is_paused_above_its_limit_until_there_is_a_reason(
    ranks, monkeypatch, fake_time, relief
):
    assert router.MAX_UNEXPECTED_BYTES == 256 * MIB
    monkeypatch.setattr(router, "MAX_UNEXPECTED_BYTES", 1000)
    ranks.post(2, tag=9)
    assert [ranks.arrives(1, size) for size in (1000 - OVERHEAD, 0)] == [True, True]
    assert not ranks.arrives(1, tag=5)
    assert (ranks.waits[-1], ranks._poller.wait(0)) == (0.01, [])
    assert ranks.arrives(2)
    match relief:
        case "take":
            ranks.receive(1)
        case "post" | "post for any":
            ranks.post(1 if relief == "post" else None, tag=5)
        case "wait":
            fake_time.on_sleep = ranks.run
            assert ranks.receive(1, tag=5, timeout=1) == b""
        case "die":
            ranks.pipes[1]._abort()
    ranks.run()
    assert (ranks.has_read(1), ranks.waits[-1]) == (relief != "die", None)
    if relief == "take":
        assert ranks.arrives(1)
        assert ranks._poller.wait(0) == []


def test_memory_is_checked_after_each_mebibyte_once_one_is_held(ranks):
    assert ranks.arrives(1, MIB - OVERHEAD)
    assert ranks.arrives(1)
    assert ranks.has_memory.mock_calls == []
    assert ranks.arrives(1, MIB - ENVELOPE - OVERHEAD)
    assert ranks.has_memory.mock_calls == [mock.call(MIB + OVERHEAD, 0)]
    assert ranks.arrives(1)
    assert ranks.has_memory.call_count == 1

    ranks.has_memory.return_value = False
    assert not ranks.arrives(1)
    assert [ranks.arrives(2), ranks.arrives(2)] == [True, False]  # each rank keeps one
    ranks.has_memory.side_effect = OSError
    ranks.run()
    assert ranks.has_read(1)


def test_a_shortage_ends_when_little_is_held(ranks):
    ranks.has_memory.return_value = False
    assert [ranks.arrives(1, MIB - ENVELOPE), ranks.arrives(1)] == [True, False]
    ranks.receive(1)
    assert [ranks.arrives(1), ranks.arrives(1)] == [True, True]


@pytest.mark.parametrize(
    ("held", "arriving", "size", "is_awaited", "is_read"),
    [
        (MIB, 0, MIB + 1, False, True),
        (MIB + 1, 0, MIB + 1, False, False),
        (MIB + 1, 0, MIB, False, True),
        (MIB + 1, 0, MIB + 1, True, True),
        (300, MIB, MIB + 1, False, False),
        (300, MIB, MIB + 1, True, True),
        (300, MIB + 1, MIB + 1, True, False),
    ],
)
def test_near_the_limit_large_messages_are_read_one_at_a_time(
    ranks, held, arriving, size, is_awaited, is_read
):
    ranks.router.send(0, USER, 0, Deadline(0), bytes(held - OVERHEAD))
    ranks.pipes[2]._pending_bytes = lambda: arriving
    ranks.has_memory.return_value = False
    if is_awaited:
        ranks.post(1)
    assert ranks.arrives(1, size - ENVELOPE) == is_read
    if not is_read:
        ranks.has_memory.assert_called_with(held, arriving + size)
        ranks.ends(2, "dies")
        assert ranks.has_read(1) == bool(arriving)
        ranks.pipes[1].poll(0)  # so that it has its memory
        ranks.run()
        assert ranks.has_read(1)


@pytest.mark.parametrize(
    ("ending", "frames", "error"),
    [
        (Ending.FINISHED, [], PeerClosedError),
        (Ending.UNKNOWN, [frame(LEFT_OPEN, 0)], PeerDiedError),
        (Ending.FAILED, [], PeerDiedError),
    ],
)
def test_a_close_says_how_it_ends_and_fails_what_waits(ranks, ending, frames, error):
    task, _ = ranks.post(2)
    ranks.arrives(1)
    ranks.router.send(1, USER, 0, Deadline(0))
    ranks.peers[1]._abort()
    ranks.pipes[2].send = send = mock.Mock(wraps=ranks.pipes[2].send)
    ranks.router.close(ending, Deadline(5))
    assert [ranks.peers[2].recv(0) for _ in frames] == frames
    assert [call.args[1] for call in send.mock_calls] == [1] * len(frames)
    with pytest.raises(error):
        ranks.peers[2].recv(0)
    assert (type(task.error), ranks.router.is_closed, ranks.threads) == (ClosedError, True, [])
    assert not ranks.router._unexpected
    assert [call[0] for call in ranks.router._poller.method_calls[-2:]] == ["wake", "close"]
    with pytest.raises(ClosedError, match="is closed"):
        ranks.router.send(0, USER, 0, Deadline(0))


def test_a_close_that_times_out_still_closes_the_other_pipes(ranks):
    ranks.pipes[1]._close = mock.Mock(side_effect=TimeoutError("slow"))
    with pytest.raises(TimeoutError, match="slow"):
        ranks.router.close(Ending.FINISHED, Deadline(0))
    assert ranks.pipes[2]._is_closed()
    del ranks.pipes[1]._close
    with mock.patch.object(os, "getpid"), pytest.raises(ClosedError, match="forked"):
        ranks.router.check_open()


def test_keys_that_are_no_longer_used_are_pruned_in_proportion():
    queue, sizes = MatchQueue(), []
    for tag in range(10):
        queue.put((0, tag, 0), "kept")
    for tag in range(10, 200):
        queue.put((0, tag, 0), "taken").take()
        sizes.append(len(queue._order))
    assert [before for before, after in zip(sizes, sizes[1:]) if after < before] == [65, 85]  # noqa: B905, RUF007
    assert (bool(queue), len(queue.keys_in_use())) == (True, 10)
    for _ in range(9):
        queue.put((1, 0, 0), "taken").take()
    assert len(queue._order[1, 0, 0]) == 1


@pytest.mark.parametrize(("size", "is_queued"), [(64 << 10, False), ((64 << 10) + 1, True)])
def test_only_a_small_send_that_is_first_in_line_skips_the_thread(
    ranks, state, monkeypatch, fake_time, size, is_queued
):
    threads = HeldThreads(monkeypatch, tasks)
    first, second = (Send(state, bytes(each), 1, 0, None).post() for each in (size, 1))
    assert (first.done, second.done, ranks.peers[1].poll(0)) == (not is_queued,) * 3
    if is_queued:
        with pytest.raises(TimeoutError, match="one has not taken"):
            Send(state, b"", 1, 0, None).run()
        assert fake_time.elapsed == 2
        threads.run_all()
    Send(state, b"last", 1, 0, None).run()
    assert state.bytes_sent == {"shared": size + 5}
    ranks.router.abort(KeyError())
    with pytest.raises(ClosedError):
        Send(state, bytes(size), 1, 0, None).post()


def test_a_small_send_to_a_full_pipe_is_queued_without_a_wait(ranks, state, monkeypatch):
    HeldThreads(monkeypatch, tasks)
    ranks.pipes[1]._send_parts = send = mock.Mock(side_effect=TimeoutError)
    assert not Send(state, b"", 1, 0, None).post().done
    assert send.call_args.args[1] == 0


def test_ranks_and_tags_have_their_ranges_and_errors_name_both_sides(state):
    for tag in (-(2**63), 2**63 - 1):
        Send(state, b"ab", 0, tag, None).run()
        assert Receive(state, buffer := bytearray(2), None, tag, None).run(0) == 0
        assert buffer == b"ab"
    for rank, tag in ((-1, 0), (3, 0), (2, 2**63), (2, -(2**63) - 1)):
        for kind in (Send, Receive):
            with pytest.raises(ValueError, match="must be from"):
                kind(state, bytearray(1), rank, tag, None)
    with pytest.raises(TypeError, match="writable"):
        Receive(state, b"", 0, 0, None)
    for source, sender in ((None, "any rank"), (2, "two")):
        with pytest.raises(TimeoutError, match=f"tag 7 came from {sender}"):
            Receive(state, bytearray(), source, 7, None).run(0)
    Send(state, b"ab", 0, 0, "a name of more than 16").run()
    with pytest.raises(
        MismatchError, match=r"sent 2 bytes of a name of more t, .* 3 bytes of uint8"
    ):
        Receive(state, bytearray(3), 0, 0, None).run(0)
