"""What the store's and the queue's C code does by itself, and what it leaves to Python."""

import pickle

import numpy as np
import pytest

from shmtransport._native import Poller, post_to_store
from shmtransport._store.protocol import ADD, DONE, GET, INTEGER, REQUEST, RESPONSE, SET
from shmtransport._store.table import Table
from support.intercept import calls_to, interrupted_at
from support.native import Fan, Sender, fanout, mappings, raises, rings


def request(number, operation, key, body=b""):
    return REQUEST.pack(0, number, operation, len(key)) + key + body


class Text(str):
    pass


@pytest.mark.parametrize(
    ("data", "is_small"),
    [
        *((each, True) for each in (b"", "", bytes(4096), "x" * 4096, "é" * 2048)),
        *((each, False) for each in (bytes(4097), "x" * 4097, "é" * 2049, "\ud800")),
        *((each, False) for each in (bytearray(1), Text("x"), None)),
    ],
    ids=lambda each: f"{each!a:.9}",
)
def test_a_key_and_a_value_of_up_to_4096_bytes_are_posted(data, is_small):
    near, far = rings()
    assert post_to_store(near, False, 7, GET, data, b"") is is_small
    assert post_to_store(near, False, 0, SET, b"key", data) is is_small
    if is_small:
        encoded = data.encode() if isinstance(data, str) else data
        assert far.recv(0) == request(7, GET, encoded)
        assert far.recv(0) == request(0, SET, b"key", encoded)
    assert not far.poll()


def test_a_post_carries_the_time_and_never_waits_or_cuts_in(clock):
    near, far = rings(4096)
    assert post_to_store(near, True, 0, SET, b"", b"")
    assert REQUEST.unpack(far.recv(0))[0] == clock.now
    assert not post_to_store(near, False, 0, SET, bytes(4096), b"")
    assert not far.poll()
    assert post_to_store(near, False, 0, SET, b"next", b"")
    assert far.recv(0) == request(0, SET, b"next")

    posted = []
    clock.on_sleep = lambda: far.poll() or posted.append(post_to_store(near, 0, 0, SET, b"", b""))
    near.send(bytes(5000))
    near._abort()
    assert [*posted, post_to_store(near, False, 0, SET, b"", b"")] == [False, False]


class Served:
    """A poller with one client, which is woken instead of waiting."""

    def __init__(self, clock):
        self.poller, (self.client, self.pipe) = Poller(), rings()
        self.values = {b"small": bytes(4096), b"large": bytes(4097), b"appended": bytearray(1)}
        self.poller.watch(self.pipe, True, False)
        clock.on_sleep = self.poller.wake

    def serve(self, *messages):
        due = [(self.pipe, message) for message in messages]
        return [left for _, left in self.poller.serve_store(due, self.values, {b"awaited": {}})]


@pytest.fixture
def served(clock):
    served = Served(clock)
    yield served
    served.poller.close()


def test_small_sets_and_gets_are_served_in_order(served):
    value = bytes(4096 - REQUEST.size - 1)
    served.client.send(request(6, GET, b"small"))
    assert not served.serve(
        request(0, SET, b""), request(0, SET, b"k", value), request(5, GET, b"k")
    )
    assert served.client.recv(0) == RESPONSE.pack(5, DONE) + value
    assert served.client.recv(0) == RESPONSE.pack(6, DONE) + bytes(4096)
    assert served.values[b""] == b""


@pytest.mark.parametrize(
    "message",
    [
        *(request(1, GET, key) for key in (b"missing", b"large", b"appended")),
        request(0, GET, b"small"),
        request(1, SET, b"key"),
        request(0, ADD, b"key"),
        request(0, SET, b"awaited"),
        request(0, SET, b"k", bytes(4096 - REQUEST.size)),
        request(0, SET, b"key")[:-1],
        request(0, SET, b"")[:-1],
        None,
    ],
    ids=range(11),
)
def test_anything_else_is_left_to_python_with_all_that_follows(served, message):
    before, later = request(0, SET, b"before"), request(0, SET, b"later")
    values = served.values | {b"before": b""}
    assert served.serve(before, message, later) == [message, later]
    assert served.serve(message, later) == [message, later]
    assert served.values == values
    assert not served.client.poll()


@pytest.mark.parametrize(
    ("old", "amount", "is_served"),
    [
        (b"41", 1, True),
        (b"007 and more", -9, True),
        (b"9" * 18, 2**63 - 10**18, True),
        (b"9" * 18, 2**63 - 10**18 + 1, False),
        (b"1" * 19, 0, False),
        *((old, 1, False) for old in (b"", b"-1", b" 1", b"x", bytearray(b"1"))),
    ],
)
def test_an_add_gives_what_python_would_or_is_left_to_it(served, old, amount, is_served):
    table, body = Table(print), INTEGER.pack(amount)
    served.values[b"k"] = table.values[b"k"] = old
    left = served.serve(message := request(5, ADD, b"k", body))
    if is_served:
        assert served.client.recv(0) == RESPONSE.pack(5, DONE) + table.apply(ADD, b"k", body)[0]
    assert (left, served.values[b"k"]) == ([message] * (not is_served), table.values[b"k"])


def test_an_add_that_is_awaited_malformed_or_unanswerable_changes_nothing(served):
    served.values |= {b"k": b"1", b"awaited": b"1"}
    before, one = dict(served.values), INTEGER.pack(1)
    for message in (request(1, ADD, b"awaited", one), request(1, ADD, b"k", one[1:])):
        assert served.serve(message) == [message]
    while served.pipe._offer((b"",), 0):
        pass
    assert served.serve(message := request(1, ADD, b"k", one)) == [message]
    assert served.values == before


def sent_at(time, message):
    return time.to_bytes(8, "little") + message[8:]


@pytest.mark.parametrize("blocker", [[], [sent_at(2, request(1, ADD, b"k"))]], ids=["none", "add"])
def test_several_clients_are_served_in_the_order_of_their_times(served, blocker):
    (other, pipe), get = rings(), sent_at(3, request(7, GET, b"k"))
    served.poller.watch(pipe, True, False)
    later = [sent_at(4, request(0, SET, b"k", b"new"))]
    for message in [sent_at(1, request(0, SET, b"k", b"old")), *blocker, *later]:
        other.send(message)
    if blocker:
        assert (served.serve(get), served.values[b"k"]) == ([*blocker, get, *later], b"old")
    else:
        assert (served.serve(get), served.values[b"k"]) == ([], b"new")
        assert served.client.recv(0) == RESPONSE.pack(7, DONE) + b"old"


def test_a_request_sent_after_the_sweep_began_waits_for_the_next(served):
    (other, pipe), late = rings(), sent_at(1 << 63, request(0, SET, b"late"))
    served.poller.watch(pipe, True, False)
    other.send(late)
    served.poller.wake()  # so there is only one round
    assert served.serve(request(0, SET, b"early")) == [late]
    assert (b"early" in served.values, b"late" in served.values) == (True, False)


def test_the_fast_path_returns_after_64_rounds_or_a_wake(served, clock):
    clock.on_reading = lambda: served.client.send(request(0, SET, b"key"))
    assert calls_to("PyList_SetSlice", served.serve, request(0, SET, b"key")) == 2 * 64
    served.poller.wake()
    assert calls_to("PyList_SetSlice", served.serve, request(0, SET, b"key")) == 2
    assert calls_to("PyList_SetSlice", served.serve, request(0, SET, b"key")) == 2 * 64


def test_a_closed_poller_serves_nothing(served):
    served.poller.close()
    with pytest.raises(ValueError, match="closed"):
        served.serve()


@pytest.fixture
def queue():
    writer, reader, _socket = fanout()
    yield Sender(writer), reader  # noqa: PT022 (which keeps the socket open)


def nested(depth):
    return [nested(depth - 1)] if depth > 1 else []


@pytest.mark.parametrize(
    ("value", "length"),
    [
        *((each, 8) for each in (2**31 - 1, -(2**31))),
        *((each, 13) for each in (2**31, -(2**63))),
        *((each, 260) for each in ("x" * 255, bytes(255))),
        *((each, 4) for each in (None, True, False)),
        ((1.5, {1: 2}), 26),
        (nested(16), 35),
        ([None] * 507, 512),
        *((each, None) for each in (2**63, "x" * 256, "é" * 128, bytes(256), "\ud800")),
        *((each, None) for each in (nested(17), [None] * 508, {1: Text()}, {Text(): 1})),
    ],
    ids=lambda each: f"{each!a:.9}",
)
def test_a_plain_value_of_up_to_512_bytes_needs_no_pickler(queue, value, length):
    sender, reader = queue
    pickled = calls_to("PyObject_CallFunctionObjArgs", sender.enqueue, value, None)
    message = reader.recv(0)
    assert repr(pickle.loads(message)) == repr(value)
    assert (None if pickled else len(message)) == length
    assert sender._sole_ring._counters() == (1, len(message), 0, 0, 0)
    assert not sender.delivered


@pytest.mark.parametrize(
    "value", [np.zeros(1), bytes(40_000), bytes(100_000)], ids=["buffer", "long", "frames"]
)
def test_what_is_not_one_small_piece_is_left_to_python(queue, value):
    sender, reader = queue
    for _ in range(2):
        sender.enqueue(value, 5)
    assert sender.delivered[0] == sender.delivered[1]
    assert sender.delivered[0][1] == 5
    assert not (reader.poll())
    assert not (sender.packer.stream)
    assert not (sender.packer.buffers)


def test_a_ring_that_is_absent_closed_or_behind_is_left_to_python(queue):
    sender, reader = queue
    ring = sender._sole_ring
    sender._sole_ring = None
    sender.enqueue(1, None)
    sender._sole_ring = reader
    sender.enqueue(1, None)
    strict = Sender(ring, max_unread=0)
    for value in range(3):
        strict.enqueue(value, None)
    ring._abort()
    strict.enqueue(3, None)
    assert len(sender.delivered) == 2
    assert [pickle.loads(message) for message, _ in strict.delivered] == [2, 3]
    assert not Sender.__new__(Sender)._try_again()


def test_a_reader_that_catches_up_during_the_spin_or_the_wait_gets_the_message_at_once(clock):
    writer, reader, _socket = fanout()
    sender = Sender(writer, max_unread=0)
    sender.enqueue(0, None)
    sender.enqueue(1, None)
    clock.on_reading = lambda: reader.poll() and reader.recv()
    sender.enqueue(2, None)
    clock.on_reading, tries = object, []
    sender._deliver = lambda _: tries.extend(
        [sender._try_again(), reader._recv_object(), sender._try_again(), sender._busy]
    )
    sender.enqueue(3, None)
    assert (tries, reader._recv_object(0), sender._busy) == ([False, 2, True, True], 3, False)


def test_an_enqueue_checks_its_timeout_and_is_not_reentrant(queue):
    sender, reader = queue

    class Reentrant:
        def __reduce__(self):
            sender.enqueue(1, None)

    with raises("busy"):
        sender.enqueue([bytes(100_000), Reentrant()], None)
    with pytest.raises(ValueError, match="NaN"):
        sender.enqueue(1, float("nan"))
    with pytest.raises(TypeError, match="bad use"):
        sender.enqueue(1)
    sender.enqueue({2}, None)
    assert reader._recv_object(0) == {2}


def test_a_wait_for_readers_counts_as_a_send(clock):
    writer, reader, _socket = fanout()
    sender = Sender(writer)
    assert calls_to("PyEval_SaveThread", writer._await_readers, 0, 0) == 0
    sender.enqueue(0, None)
    sender.enqueue(1, None)
    clock.on_sleep = lambda: sender.enqueue(2, None)
    assert writer._await_readers(0, 0.001) is False
    assert len(sender.delivered) == 1
    with interrupted_at(1), pytest.raises(KeyboardInterrupt):
        writer._await_readers(0, None)
    assert writer._await_readers(1, 0) is True
    assert (writer._fall_back(), writer._counters()[0]) == (False, 2)
    assert [reader._recv_object(0), reader._recv_object(0)] == [0, 1]
    assert (writer._fall_back(), writer._counters()[0]) == (True, 3)
    reader._close(0, True)
    assert writer._reader_states() == [("peer-closed", 2)]


@pytest.mark.parametrize(
    "call", ["_add_reader(1)", "_await_readers(0, 0)", "_fall_back()", "_reader_states()"]
)
def test_a_closed_fanout_refuses(call):
    writer = Fan(*mappings(1 << 16, 1, 2), 1, 1)
    with pytest.raises(TypeError, match="new mapping"):
        writer.__init__(*mappings(1 << 16, 1, 2), 1, 1)
    writer._abort()
    with raises("closed"):
        eval(f"writer.{call}")


@pytest.mark.parametrize(("busy_poll", "yields"), [(0, 4), (0.001, 20)])
def test_a_readers_busy_poll_is_in_seconds(clock, busy_poll, yields):
    writer, reader, _socket = fanout(busy_poll=busy_poll)
    clock.on_sleep = lambda: writer._offer((b"",))
    for _ in range(2):
        clock.yields = 0
        reader.recv()
    assert clock.yields == yields
