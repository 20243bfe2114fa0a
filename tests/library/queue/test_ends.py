"""A queue's arguments, its reader's markers, and the steps by which its ends are made."""

import os
import pickle
import sys
from unittest import mock

import pytest

from shmtransport import (
    ClosedError,
    MessageQueue,
    PeerDiedError,
    ProtocolError,
    TransportError,
)
from shmtransport._net import interfaces
from shmtransport._options import make_options
from shmtransport._os import cgroup, segments
from shmtransport._queue import queue, reader, registration
from shmtransport._queue.errors import QueuePipe
from shmtransport._queue.handle import Handle
from shmtransport._queue.process_groups import Ranks
from shmtransport._queue.registration import ReaderRegistry
from support import CALL_TIMEOUT, new_address
from support.fakes import finish, pipe_pair
from support.queues import formed


@pytest.fixture
def made(monkeypatch):
    """Replaces the writer, and the socket that it would listen on."""
    monkeypatch.setattr(
        queue, "ServerSocket", lambda place, **options: mock.Mock(address=place, **options)
    )
    monkeypatch.setattr(queue, "Writer", writer := mock.Mock())
    monkeypatch.setattr(interfaces, "routable_address", lambda: queue.TcpAddress("routable", 0))
    monkeypatch.delenv("VLLM_HOST_IP", raising=False)
    return writer


def test_the_defaults_and_the_limits_are_the_manuals(made):
    for sizes, ring_bytes in (
        ({}, 4 << 20),
        ({"max_chunk_bytes": 1}, 10),
        ({"max_chunks": 1, "max_chunk_bytes": 7}, 7),
    ):
        handle = MessageQueue(65536, 0, **sizes).export_handle()
        assert (handle._ring_bytes, len(handle._authkey)) == (ring_bytes, 32)
    assert made.call_args.args[0].open_to_all_users
    assert "_authkey" not in repr(handle)
    for counts in (
        (65537, 0),
        (1, 2),
        (1, -1),
        (1, 1, None, 0),
        (1, 1, None, 1, 0),
        (2, 2, [1, 1]),
    ):
        with pytest.raises(ValueError, match="must be"):
            MessageQueue(*counts)
    made.side_effect = KeyError
    with pytest.raises(KeyError):
        MessageQueue(0, 0)
    made.call_args.args[0].close.assert_called_once()


@pytest.mark.parametrize(
    ("local", "variable", "options", "remote_address"),
    [
        (1, "named", {"connect_ip": "given"}, None),
        (0, "named", {"connect_ip": "given", "address": "tcp://own:5"}, "tcp://own:5"),
        (0, "named", {"connect_ip": "given"}, "tcp://given:0"),
        (0, "named", {}, "tcp://named:0"),
        (0, "", {}, "tcp://routable:0"),
    ],
)
def test_where_a_writer_listens(made, monkeypatch, local, variable, options, remote_address):
    monkeypatch.setenv("VLLM_HOST_IP", variable)
    assert MessageQueue(1, local, **options).handle.remote_subscribe_addr == remote_address


class Others:
    """A stateless group in which this is rank 0. Rank 1 gives the same, unless `at` is its step."""

    rank, world_size = 0, 2

    def __init__(self, at=None, theirs=None):
        self.steps, self._at, self._theirs = [], at, theirs

    def all_gather_obj(self, mine):
        self.steps.append(mine)
        return [mine, self._theirs if len(self.steps) == self._at else mine]


@pytest.mark.parametrize(
    ("place", "local", "host"),
    [
        (("here", 1), [1], "127.0.0.1"),
        (("here", 2), [1], "routable"),
        (("there", 1), [], "routable"),
    ],
)
def test_a_groups_writer_knows_where_its_readers_are(made, monkeypatch, place, local, host):
    monkeypatch.setattr(interfaces, "place", lambda: ("here", 1))
    handle = MessageQueue.create_from_process_group(Others(1, ((place, 0), "")), 9, 9).handle
    assert (handle.local_reader_ranks, handle._address, handle._writer_rank) == (
        local,
        f"tcp://{host}:0",
        0,
    )
    made.return_value.wait_until_ready.assert_called_once_with(1800)
    made.return_value.close.assert_not_called()


@pytest.mark.parametrize("writer_rank", [0, 1])
def test_a_queue_is_closed_if_another_rank_cannot_join(made, monkeypatch, writer_rank):
    joined = mock.MagicMock(**{"__exit__.return_value": False})
    monkeypatch.setattr(MessageQueue, "create_from_handle", lambda *_, busy_poll: joined)
    with pytest.raises(TransportError, match="rank 1 could not create the queue: why"):
        MessageQueue.create_from_process_group(Others(3, (None, "why")), 9, 9, writer_rank)
    (joined.__exit__ if writer_rank else made().close).assert_called_once()


@pytest.mark.parametrize("options", [{}, {"blocking": True}])
def test_queues_with_a_single_reader_wait_only_if_asked_to(made, options):
    own, handles = MessageQueue.create_from_process_group_single_reader(Others(), 9, 9, **options)
    assert made().wait_until_ready.call_count == len(options)
    assert (own.handle._joins_on_first_use, handles[0]._joins_on_first_use) == (True, False)
    assert handles[0].remote_subscribe_addr == own.handle._address


def test_what_is_not_a_process_group_is_refused(monkeypatch):
    for module, words in (
        (None, "is not loaded"),
        (mock.Mock(ProcessGroup=int), "this rank is in"),
    ):
        monkeypatch.setitem(sys.modules, "torch.distributed", module)
        with pytest.raises(TypeError, match=words):
            Ranks("group")


class Played:
    """A reader, with the writer's ends of its ring and of its fallback."""

    def __init__(self):
        self.end, self.ring = pipe_pair(kind=reader.ReaderEnd)
        self.end.fallback, self.socket = pipe_pair(None, QueuePipe)
        self.queue = MessageQueue.__new__(MessageQueue)
        self.queue._reader, self.queue._close_in_background = self.end, object


def test_a_marker_is_no_message_and_the_fallback_is_waited_for_again_after_a_timeout():
    played = Played()
    reading, ring = played.queue, played.ring
    assert not reading.readable()
    with pytest.raises(TimeoutError, match="waits for other readers"):
        reading.wait_until_ready(0)
    ring.send(b"")
    assert not reading.readable()
    played.socket.send(b"")
    for number in range(2):
        ring.send_object("direct")
        assert (reading.readable(), reading.dequeue(0), played.end.is_direct) == (
            True,
            "direct",
            True,
        )
        ring.send(b"")
        with pytest.raises(TimeoutError):
            reading.dequeue(0)
        assert (reading.readable(), played.end.is_direct) == (True, False)
        played.socket.send_object(number)
        assert (reading.dequeue(0), reading.readable()) == (number, False)
    played.end.fallback = None
    ring.send(b"")
    with pytest.raises(ProtocolError, match="corrupt"):
        reading.dequeue(0)
    reading.shutdown()
    with pytest.raises(ClosedError, match="cancelled"):
        reading.readable()


def test_the_fallback_gets_what_is_left_of_the_timeout(fake_time):
    played = Played()
    played.ring.send(b""), played.ring.send_object(1), played.ring.send(b"")
    played.queue.dequeue(0)
    load = played.end._load
    played.end._load = lambda marker: fake_time.sleep(2) or load(marker)
    played.end.receive = lambda deadline: deadline.left()
    assert played.queue.dequeue(5) == 3


def test_a_signal_handlers_timeout_is_not_taken_for_the_readers_own():
    played = Played()
    played.end.recv = mock.Mock(side_effect=TimeoutError("the handler's"))
    with pytest.raises(TimeoutError, match="the handler's"):
        played.queue.wait_until_ready()


@pytest.mark.parametrize(
    ("pending", "answers", "polls"), [([1], [], 0), ([], [False, True], 2), ([], [False] * 9, 3)]
)
def test_a_spin_ends_with_an_item_a_message_or_its_deadline(fake_time, pending, answers, polls):
    played, answer = Played(), iter(answers).__next__
    played.end.is_readable = lambda seconds: fake_time.sleep(seconds) or answer()
    played.queue.spin_until_readable(pending, fake_time.now + 0.00025)
    assert fake_time.sleeps == pytest.approx([0.0001, 0.0001, 0.00005][:polls])


@pytest.mark.parametrize(("transport", "reclaims"), [("shm-posix", 1), ("shm-memfd", 0)])
def test_a_reader_closes_both_pipes_without_waiting(monkeypatch, transport, reclaims):
    monkeypatch.setattr(segments, "reclaim_orphans", reclaim := mock.Mock())
    end = mock.Mock(transport=transport, **{"_close.side_effect": TimeoutError})
    reader.ReaderEnd.disconnect(end, finished=True)
    end.fallback._close.assert_called_once_with(0, True)
    assert reclaim.call_count == reclaims


@pytest.mark.parametrize(("cpus", "seconds"), [(2, 0.01), (1.5, 0)])
def test_a_reader_busy_polls_unless_it_has_a_cpu_quota(monkeypatch, cpus, seconds):
    monkeypatch.setattr(os, "sched_getaffinity", {0: {0, 1}}.get)  # 0 is this process
    monkeypatch.setattr(cgroup, "usable_cpus", lambda: cpus)
    monkeypatch.setattr(reader, "ReaderEnd", made := mock.Mock(wraps=reader.ReaderEnd))
    with formed(["shm-memfd"]) as (_, (reading,)):
        assert (reading._reader.fallback.transport, reading._is_awaited_by_children) == (
            "uds",
            False,
        )
    assert made.call_args.args[0].busy_poll_seconds == seconds


@pytest.mark.parametrize(
    ("variable", "given", "seconds"),
    [("0", None, 0), (" 0.025\n", None, 0.025), (" ", None, 0), ("0.02", 0, 0), ("x", 1e-3, 1e-3)],
)
def test_the_argument_and_then_the_variable_set_the_busy_poll(
    monkeypatch, variable, given, seconds
):
    monkeypatch.setenv("SHMTRANSPORT_BUSY_POLL", variable)
    monkeypatch.setattr(cgroup, "usable_cpus", lambda: 0.5)
    monkeypatch.setattr(reader, "ReaderEnd", made := mock.Mock(wraps=reader.ReaderEnd))
    with (
        MessageQueue(1, 1) as writer,
        MessageQueue.create_from_handle(writer.handle, 0, busy_poll=given) as reading,
    ):
        writer.enqueue("step")
        assert reading.dequeue() == "step"
    assert made.call_args.args[0].busy_poll_seconds == seconds


@pytest.mark.parametrize("value", [-0.001, 0.0251, 10, float("nan"), "10ms"])
def test_a_bad_busy_poll_is_refused_and_leaves_the_rank_free(monkeypatch, value):
    monkeypatch.setenv("SHMTRANSPORT_BUSY_POLL", str(value))
    with MessageQueue(1, 1) as writer:
        for name, given in [("SHMTRANSPORT_BUSY_POLL", None), ("busy_poll", value)]:
            with pytest.raises(ValueError, match=f"^{name} must be from 0 to 0.025 seconds, not"):
                MessageQueue.create_from_handle(writer.handle, 0, busy_poll=given)
        with MessageQueue.create_from_handle(writer.handle, 0, busy_poll=0):
            writer.wait_until_ready()


def test_a_connected_reader_gives_the_handshake_half_an_hour(monkeypatch, fake_time):
    def connect(_addresses, run_handshake, deadline):
        return deadline.left(), finish(run_handshake(None)) and deadline.left()

    monkeypatch.setattr(reader, "connect_to_listening", connect)
    monkeypatch.setattr(reader, "_handshake", mock.AsyncMock())
    assert reader.join(Handle([], None, "", [], b"", 1), 0, None, 0) == (60, 1800)


def test_twenty_missing_readers_are_named_and_a_long_reason_is_cut():
    registry = ReaderRegistry(
        Handle([*range(30)], None, "", [], b"", 1), 31, make_options(), mock.Mock()
    )
    assert registry.describe_missing().startswith("31 of 31 readers (rank 0, ")
    assert registry.describe_missing().endswith(" rank 19)")
    registry.destinations.append(joined := mock.Mock())
    registry._abort(KeyError("x" * 2000))
    assert (len(registry._rejection_reason(0)), joined.broken, joined.end._abort.called) == (
        1000,
        True,
        True,
    )


def test_rings_come_first_and_the_segments_files_close_once_all_have_joined():
    with formed(["uds", "shm-memfd"]) as (writing, _):
        registry = writing._writer._registry
        assert [type(each).__name__ for each in registry.destinations] == [
            "RingDestination",
            "PipeDestination",
        ]
        assert registry._shared_segments._segments["shm-memfd"].descriptor == -1
        assert not registry.is_registering


def test_a_reader_that_was_joining_when_another_failed_is_refused(monkeypatch):
    select_transport = registration.select_transport

    async def select_and_fail(*arguments):
        selected = await select_transport(*arguments)
        writing._writer._registry._abort(KeyError("another's"))
        return selected

    monkeypatch.setattr(registration, "select_transport", select_and_fail)
    with MessageQueue(1, 1) as writing:
        with (
            MessageQueue.create_from_handle(writing.handle, 0) as reading,
            pytest.raises(PeerDiedError),
        ):
            reading.wait_until_ready(CALL_TIMEOUT)
        assert writing.readers == []


def test_a_rank_has_to_be_in_the_group_and_a_handle_has_to_be_ours(made):
    for create in (
        MessageQueue.create_from_process_group,
        MessageQueue.create_from_process_group_single_reader,
    ):
        with pytest.raises(ValueError, match="from 0 to 1, not 2"):
            create(Others(), 9, 9, 2)
    with pytest.raises(TypeError, match="must come from"):
        MessageQueue.create_from_handle(object(), 0)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(MessageQueue(0, 0))


@pytest.mark.parametrize(("rank", "name"), [(None, "the writer"), (3, "the writer, rank 3")])
def test_a_writer_that_is_not_there_is_named(rank, name):
    with pytest.raises(PeerDiedError, match=f"^{name} is not at unix"):
        reader.join(Handle([], None, new_address(), [], b"", 1, rank), 0, None, 0)
