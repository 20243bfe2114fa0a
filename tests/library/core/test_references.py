"""No call of the extension leaks, whether it succeeds, is refused, or finds memory short."""

import contextlib
import ctypes
import errno
import gc
import itertools
import os
import pickle
import sys

import numpy as np
import pytest

from shmtransport import _native
from shmtransport._native import Poller, combine, convert
from shmtransport._store.protocol import ADD, GET, REQUEST, SET
from support import native
from support.intercept import fake_clock, intercepted, short_of_memory
from support.native import ProblemError, Sender, fanout, rings, spaces, streams


class Record(ctypes.Structure):
    _pack_ = 1
    _fields_ = (("number", ctypes.c_int), ("row", ctypes.c_short * 2))


RECORD, OBJECTS = Record(), np.zeros(1, object)
RECORDS = np.zeros(1, [("a", "i4"), ("b", "f4")])
RECORDS_VIEW = memoryview(RECORDS)
LASTING = [
    *((None, True, False) if sys.version_info < (3, 12) else ()),  # which are immortal from then on
    *(TypeError, ProblemError, KeyboardInterrupt, SystemExit, pickle),
    *(Record, Record._fields_, *Record._fields_, Record._fields_[1][1], ctypes.c_short),
    *(RECORD, RECORDS, RECORDS.dtype, RECORDS_VIEW, OBJECTS),
    *(_native.Mapping, Poller, native.End, native.Fan, native.Space, Sender),
]
SCENARIOS = []


def scenario(run):
    SCENARIOS.append(run)
    return run


@contextlib.contextmanager
def refused(kind=ProblemError):
    """Unlike `pytest.raises`, this keeps no traceback."""
    try:
        yield
    except kind:
        return
    pytest.fail(f"no {kind.__name__} was raised")


@scenario
def sends_and_receives():
    for near, far in (rings(4096), streams()):
        near.send(bytearray(b"one"))
        near._send_parts((bytearray(b"t"), bytearray(b"wo")))
        near._offer((bytearray(b"three"),))
        near.send(pickle.dumps([4]))
        near.send(b"\0five")
        assert far.recv() == b"one"
        assert far.poll()
        assert far.recv_into(bytearray(3)) == 3
        assert far.recv_into(bytearray(5)) == 5
        assert far._recv_object() == [4]
        assert far._recv_object() == b"\0five"
        with refused(TypeError):
            near._send_parts((bytearray(1), None))
        near.send(b"left")
        assert far.poll()
        near._close(0, True)


@scenario
def waits_that_are_logged():
    near, far = rings(4096)
    with fake_clock(), refused():
        near.send(bytes(5000), 0.06)
    assert near.logs
    assert not far.poll()
    near.send(b"new")
    assert far.recv() == b"new"
    near, far = streams()
    assert not near._offer((bytes(1 << 20),), 0)
    with fake_clock(), intercepted("setsockopt", lambda *_: 0):
        near._close(0.002, True)
    assert near.logs


@scenario
def buffers_that_are_inspected():
    for values in (RECORD, RECORDS, RECORDS_VIEW):
        _native.check_values(values)
    with refused(TypeError):
        _native.check_values(OBJECTS)
    assert _native.dtype_of(bytearray(1)) == "uint8"


@scenario
def kernels():
    output = bytearray(2)
    combine(output, [bytearray(b"\1\2"), bytearray(b"\3\4")], "sum", "int8")
    assert output == b"\4\6"
    convert(bytearray(4), "float32", bytearray(2), "float16")
    for inputs, op, dtype in (
        ([bytearray(2)], "none", "int8"),
        ([bytearray(2)], "sum", "int32"),
        ([bytearray(2), bytearray(1)], "sum", "int8"),
    ):
        with refused(ValueError):
            combine(output, inputs, op, dtype)
    assert _native._variants()["portable"]


@scenario
def a_queue():
    writer, reader, _socket = fanout()
    sender = Sender(writer)
    for value in ([1], {2}, np.zeros(1)):
        sender.enqueue(value, None)
    assert [reader._recv_object(0), reader._recv_object(0)] == [[1], {2}]
    with refused(TypeError):
        sender.enqueue((each for each in ()), None)
    assert writer._reader_states() == [(None, 2)]


def unless_short(results):
    if any(type(result) is MemoryError for _, result in results):
        raise MemoryError
    return results


@scenario
def a_poller():
    (near, far), (other, gone), poller = rings(4096), streams(), Poller()
    poller.watch(far, True, True)
    poller.watch(gone, True, False)
    near.send(b"one")
    assert poller.wait(0) == [far]
    assert unless_short(poller.gather(0)) == [(far, None), (far, b"one")]
    poller.forget(far)
    other._abort()
    assert [type(error) for _, error in unless_short(poller.sweep())] == [ProblemError]


@scenario
def ordering_two_clients():
    first, second = ("a", (1).to_bytes(8, "little")), ("b", None)
    assert _native.order_requests([second], 5, [first, second]) == ([first, second], [second])


@scenario
def a_store():
    (near, far), poller, values = rings(4096), Poller(), {}
    poller.watch(far, True, False)
    assert _native.post_to_store(near, False, 0, SET, "key", b"value")
    assert _native.post_to_store(near, False, 1, GET, "key", b"")
    assert _native.post_to_store(near, False, 0, SET, "count", b"41")
    assert _native.post_to_store(near, False, 3, ADD, "count", (1).to_bytes(8, "little"))
    near.send(last := REQUEST.pack(0, 2, GET, 7) + b"missing")
    due = unless_short(poller.serve_store([], values, {}))
    assert due[-1] == (far, last)
    if len(due) > 1:
        raise MemoryError  # which the fast path leaves for Python to meet
    assert values == {b"key": b"value", b"count": b"42"}


@scenario
def collectives():
    (alone,) = spaces(1)
    alone.reduce(bytearray(8), "sum", None, -1)
    alone.reduce_scatter(bytearray(8), [bytearray(8)], "sum", None)
    alone.exchange("", [bytearray(8)], [bytearray(8)])
    with refused(ValueError):
        alone.exchange("", [bytearray(8), bytearray(8)], [])
    with refused():
        alone.exchange("", [bytearray(8)], [bytearray(9)])
    with refused():
        alone.reduce_scatter(bytearray(8), [bytearray(9)], "sum", None)
    first, _second = spaces(2)
    first.timeout = 0.03
    with fake_clock(), refused():
        first.reduce(bytearray(8), "sum", None, -1)
    assert first._waiting_for() == []


@scenario
def steps_that_are_interrupted():
    errors = [SystemExit(), KeyboardInterrupt()]

    def step():
        if errors:
            raise errors.pop()
        return [errors]

    with refused(KeyboardInterrupt):
        _native.complete(step)
    assert _native.interface_addresses()


def held(slots):
    gc.collect()
    sys._clear_type_cache()  # which keeps the names that the extension looks up
    *allocators, free = (slot.calls for slot in slots)
    descriptors = len(os.listdir("/proc/self/fd"))
    counts = [sys.getallocatedblocks(), sum(allocators) - free, descriptors, _native.mapped_bytes()]
    return counts + [sys.getrefcount(each) for each in LASTING]


@pytest.mark.parametrize("run", SCENARIOS)
def test_nothing_leaks(run):
    """A cache may grow in some runs, whereas a leak shows in every one."""
    with contextlib.ExitStack() as stack:
        names = ("malloc", "calloc", "aligned_alloc")
        slots = [stack.enter_context(intercepted(name)) for name in names]
        slots.append(stack.enter_context(intercepted("free", lambda at, *_: free(at, slots[-1]))))
        counts = np.zeros((13, len(held(slots))), int)
        for row in counts:
            run()
            row[:] = held(slots)
    changes = np.diff(counts, axis=0)
    assert not (changes > 0).all(0).any(), changes[-1]
    assert not (changes < 0).all(0).any(), changes[-1]


def free(address, slot):
    slot.calls -= not address
    ctypes.pythonapi.free(ctypes.c_void_p(address))
    return 0


@pytest.mark.parametrize("run", SCENARIOS)
def test_a_failed_allocation_gives_the_right_result_or_says_so(run):
    run()
    descriptors, mapped = len(os.listdir("/proc/self/fd")), _native.mapped_bytes()
    with short_of_memory() as countdown:
        for failing in itertools.count(1):
            countdown.value = failing
            try:
                run()
            except (MemoryError, OSError) as error:
                assert getattr(error, "errno", errno.ENOMEM) == errno.ENOMEM  # noqa: PT017
            if countdown.value > 0:
                break
    assert failing > 1 or run is buffers_that_are_inspected
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert _native.mapped_bytes() <= mapped
