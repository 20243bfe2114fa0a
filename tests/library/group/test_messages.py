import itertools
import sys
import threading

import pytest

import shmtransport
from shmtransport import Group
from shmtransport._group.p2p import router
from shmtransport._group.send_recv import Receive
from shmtransport._options import Deadline
from shmtransport._os.tasks import Task
from support import CALL_TIMEOUT, CLOG, in_thread, wait_until
from support.groups import LAYOUTS, DictStore, formed, on_all


@pytest.fixture(params=["shared", "sockets", "hosts"])
def groups(request):
    with formed(LAYOUTS[request.param]) as all_of_them:
        yield all_of_them


def take(group, size, *arguments, **keywords):
    buffer = bytearray(size)
    return group.recv(buffer, *arguments, **keywords), bytes(buffer)


def post(group, buffer, source, tag):
    task = Task()
    task.cancel = Receive(group._state, buffer, source, tag, None).post(task)
    return task


def result(task):
    assert task.wait(Deadline(CALL_TIMEOUT))
    return task.result()


def test_tags_and_sources_pick_the_message_and_keep_its_order(groups):
    first, second, third = groups[:3]
    for content, tag in [(b"a", 1), (b"b", -2), (b"c", 1)]:
        first.send(content, 2, tag)
    second.send(b"d", 2, 1)
    third.send(b"e", 2, 7)
    assert take(third, 1, 1, 1) == (1, b"d")
    assert take(third, 1, None, -2) == (0, b"b")
    assert [take(third, 1, tag=1) for _ in range(2)] == [(0, b"a"), (0, b"c")]
    assert take(third, 1, 2, 7) == (2, b"e")


def test_large_sends_among_all_ranks_neither_deadlock_nor_block_a_collective(groups):
    def swap(group):
        group.send(CLOG, (group.rank + 1) % group.size)
        group.barrier()
        return take(group, len(CLOG))

    assert on_all(swap, groups) == [((each.rank - 1) % each.size, CLOG) for each in groups]


@pytest.mark.parametrize(("size", "dtype"), [(3, None), (5, None), (4, "int32")])
def test_a_receive_that_does_not_match_names_both_ranks(groups, size, dtype):
    groups[0].send(b"four", 1)
    with pytest.raises(shmtransport.MismatchError, match=r"rank 0 .* 4 bytes of uint8, and rank 1"):
        take(groups[1], size, 0, dtype=dtype)


def test_a_receive_that_times_out_or_is_cancelled_loses_nothing():
    with formed([0, 0]) as (sender, receiver):
        receiver.timeout = 0.01
        with pytest.raises(TimeoutError, match="tag 3 came from rank 0 "):
            take(receiver, 2, 0, 3)
        assert post(receiver, bytearray(2), 0, 3).cancel()
        later = post(receiver, buffer := bytearray(2), None, 3)
        sender.send(b"hi", 1, 3)
        assert (result(later), buffer) == (0, b"hi")


def test_a_receiver_that_falls_behind_holds_the_sender_back(monkeypatch):
    monkeypatch.setattr(router, "MAX_UNEXPECTED_BYTES", 1 << 20)
    with (
        formed([0, 0]) as (sender, receiver),
        in_thread(lambda: [sender.send(CLOG, 1, tag) for tag in range(4)]) as sending,
    ):
        wait_until(lambda: receiver._state.router._paused)
        assert not sending.done()
        assert [take(receiver, len(CLOG), 0, tag)[1] for tag in (3, 0, 2, 1)] == [CLOG] * 4


def test_what_was_sent_before_a_close_arrives_and_then_the_close(groups):
    groups[0].send(b"last", 1)
    groups[0].close()
    assert take(groups[1], 4, 0) == (0, b"last")
    with pytest.raises(shmtransport.PeerClosedError, match="rank 0 "):
        take(groups[1], 4, 0)
    with pytest.raises(shmtransport.ClosedError):
        groups[0].send(b"more", 1)


def test_a_close_ends_a_receive_on_another_thread(groups):
    with in_thread(take, groups[0], 1) as waiting:
        wait_until(lambda: groups[0]._state.router._awaited)
        groups[0].close()
        with pytest.raises(shmtransport.ClosedError):
            waiting.result(CALL_TIMEOUT)


def test_the_oldest_receive_that_fits_gets_the_message():
    with formed([0, 0, 0]) as (first, second, receiver):
        buffers = [bytearray(1) for _ in range(4)]
        tasks = [
            post(receiver, buffer, source, 0)
            for buffer, source in zip(buffers, [1, None, 0, None], strict=True)
        ]
        for content in (b"a", b"b", b"c"):
            first.send(content, 2)
        assert result(tasks[3]) == 0
        second.send(b"d", 2)
        assert result(tasks[0]) == 1
        assert buffers == [b"d", b"a", b"b", b"c"]


def test_open_receives_are_not_searched_and_cancelled_ones_are_not_kept():
    def lines_run(open_receives):
        count = itertools.count()

        def trace(*_):
            next(count)
            return trace

        with formed([0]) as (group,):
            others = [post(group, bytearray(), 0, 1 + n) for n in open_receives]
            sys.settrace(trace)
            try:
                task = post(group, bytearray(), 0, 0)
                group.send(b"", 0)
            finally:
                sys.settrace(None)
            assert task.done
            assert all(each.cancel() for each in others)
            assert not group._state.router._posted
        return next(count)

    assert lines_run(range(1000)) < 2 * lines_run(range(1))


def test_tags_that_are_used_once_are_not_kept():
    with formed([0]) as (group,):
        for tag in range(2000):
            group.send(b"", 0, tag)
            group.recv(bytearray(), 0, tag)
        assert len(group._state.router._unexpected._order) < 100


def test_threads_that_receive_at_once_get_each_message_once():
    with formed([0, 0]) as (sender, receiver):
        for number in range(3000):
            sender.send(number.to_bytes(2), 1)
        taken = on_all(lambda _: [take(receiver, 2)[1] for _ in range(1000)], range(3))
    assert sorted(itertools.chain(*taken)) == [number.to_bytes(2) for number in range(3000)]


def test_a_rank_that_ends_with_the_group_open_fails_no_receive_from_any_rank():
    store = DictStore()
    first, second, receiver = on_all(lambda rank: Group(store, rank, 3, CALL_TIMEOUT), range(3))
    first.send(b"a", 2)
    first._close_in_background()
    assert take(receiver, 1) == (0, b"a")
    with pytest.raises(shmtransport.PeerDiedError, match="ended without closing"):
        take(receiver, 1, 0)
    with in_thread(take, receiver, 1) as waiting:
        wait_until(lambda: receiver._state.router._awaited)
        second.send(b"b", 2)
        assert waiting.result(CALL_TIMEOUT) == (1, b"b")
    second.close()
    with receiver, pytest.raises(shmtransport.PeerDiedError, match="rank 0 "):
        take(receiver, 1)


@pytest.mark.parametrize(
    ("transport", "to", "counter"),
    [("shm-memfd", 1, "shared_bytes"), ("uds", 0, "shared_bytes"), ("uds", 1, "socket_bytes")],
)
def test_a_message_is_counted_by_the_way_that_it_took(transport, to, counter):
    with formed([transport] * 2) as groups:
        before = groups[0].stats
        groups[0].send(bytes(1000), to)
        take(groups[to], 1000)
        assert groups[0].stats == before._replace(**{counter: getattr(before, counter) + 1000})


def test_a_send_times_out_instead_of_overtaking_a_posted_one():
    with formed([0, 0]) as (sender, _):
        released = threading.Event()
        sender._state.send_queues[1].submit(lambda: released.wait(CALL_TIMEOUT))
        sender.timeout = 0.05
        with pytest.raises(TimeoutError, match=r"rank 1 .* has not taken every message"):
            sender.send(b"x", 1)
        sender.timeout = CALL_TIMEOUT
        released.set()
