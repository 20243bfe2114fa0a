"""The store's encoding, operations and ordering, without a server."""

import datetime
import math

import pytest

from shmtransport import ProtocolError
from shmtransport._native import order_requests
from shmtransport._store import arguments, protocol
from shmtransport._store.protocol import INTEGER, pack_list
from shmtransport._store.table import MissingKeys, OperationError, Table

N, TOP = INTEGER.pack, 2**63


def test_a_release_keeps_the_numbers_of_its_service():
    """Two builds that both say "store 2" have to understand each other."""
    operations = """
        SET GET ADD WAIT CHECK COMPARE_SET DELETE APPEND MULTI_GET MULTI_SET COUNT_KEYS LIST_KEYS
        PUSH POP QUEUE_LENGTH BARRIER AWAIT_COUNT CLOCK CANCEL WITHDRAW CONFIRM
    """
    outcomes = "DONE CANCELLED NOT_A_NUMBER EMPTY TOO_LARGE"
    assert (protocol.SERVICE, protocol.MAX_MESSAGE_BYTES) == ("store 2", 2**30)
    assert [getattr(protocol, name) for name in operations.split()] == list(range(1, 22))
    assert [getattr(protocol, name) for name in outcomes.split()] == list(range(5))
    assert pack_list([b"ab", b""]) == b"\2\0\0\0ab\0\0\0\0"


def run(*steps):
    """Return the last step's result, and the keys that it said were written."""
    written = []
    table = Table(written.append)
    for name, key, body in steps:
        written.clear()
        try:
            result = table.apply(getattr(protocol, name), key, body)
        except OperationError as error:
            result = error.outcome
    return (b"".join(result) if type(result) in (list, tuple) else result), written


SET, PUSH, GET = ("SET", b"k", b"5"), ("PUSH", b"k", b"item"), ("GET", b"k", b"")
K, K_AND_X = pack_list([b"k"]), pack_list([b"k", b"x"])
MULTI_SET = ("MULTI_SET", b"", pack_list([b"k", b"1", b"x", b"2"]))
APPEND, BARRIER = ("APPEND", b"k", b"6"), ("BARRIER", b"k", N(2))


@pytest.mark.parametrize(
    ("steps", "result", "written"),
    [
        ([SET], b"", [b"k"]),
        ([GET], MissingKeys([b"k"], True), []),
        ([SET, APPEND, APPEND, GET], b"566", []),
        ([APPEND], b"", [b"k"]),
        ([PUSH, GET], b"", []),
        ([PUSH, GET, ("COUNT_KEYS", b"", b"")], N(0), []),
        ([SET, ("WAIT", b"", K)], b"", []),
        ([SET, ("WAIT", b"", K_AND_X)], MissingKeys([b"x"], False), []),
        ([PUSH, ("CHECK", b"", K)], N(1), []),
        ([SET, ("CHECK", b"", K_AND_X)], N(0), []),
        ([("COMPARE_SET", b"k", pack_list([b"", b"new"]))], b"new", [b"k"]),
        ([("COMPARE_SET", b"k", pack_list([b"old", b"new"]))], b"old", []),
        ([SET, ("COMPARE_SET", b"k", pack_list([b"old", b"new"]))], b"5", []),
        ([SET, ("DELETE", b"k", b"")], N(1), []),
        ([SET, *[("DELETE", b"k", b"")] * 2], N(0), []),
        ([MULTI_SET], b"", [b"k", b"x"]),
        ([MULTI_SET, ("MULTI_GET", b"", K_AND_X)], pack_list([b"1", b"2"]), []),
        ([MULTI_SET, ("LIST_KEYS", b"", b"")], K_AND_X, []),
        ([SET, ("MULTI_GET", b"", K_AND_X)], MissingKeys([b"x"], True), []),
        ([SET, ("ADD", b"k", N(-7))], N(-2), [b"k"]),
        ([SET, ("AWAIT_COUNT", b"k", N(5))], b"", []),
        ([SET, ("AWAIT_COUNT", b"k", N(6))], MissingKeys([b"k"], True), []),
        ([BARRIER], MissingKeys([b"k"], False), []),
        ([BARRIER, BARRIER], b"", [b"k"]),
        ([PUSH], b"", [b"k"]),
        ([PUSH, PUSH, ("POP", b"k", N(0)), ("QUEUE_LENGTH", b"k", b"")], N(1), []),
        ([PUSH, ("POP", b"k", N(1))], b"item", []),
        ([PUSH, *[("POP", b"k", N(1))] * 2], MissingKeys([b"k"], True), []),
        ([("POP", b"k", N(0))], protocol.EMPTY, []),
        ([SET, ("POP", b"k", N(1))], protocol.EMPTY, []),
    ],
)
def test_an_operations_result_and_the_waits_that_it_may_end(steps, result, written):
    assert run(*steps) == (result, written)


@pytest.mark.parametrize(
    ("text", "amount", "count"),
    [
        (b" +007 apples", 1, 8),
        (b"-0", 0, 0),
        (b"%d" % (TOP - 1), 0, TOP - 1),
        (b"%d" % (TOP - 1), 1, -TOP),
        (b"%d" % -TOP, -1, TOP - 1),
        *((text, 0, None) for text in (b"%d" % TOP, b"%d" % (-TOP - 1), b"", b"-", b"x1")),
    ],
)
def test_a_counter_is_a_signed_64_bit_integer_that_wraps(text, amount, count):
    result, _ = run(("SET", b"k", text), ("ADD", b"k", N(amount)))
    assert result == (protocol.NOT_A_NUMBER if count is None else N(count))


def test_a_value_is_copied_once_for_many_appends_or_many_reads():
    table = Table(id)
    table.apply(protocol.APPEND, b"k", b"ab")
    growing = table.values[b"k"]
    table.apply(protocol.APPEND, b"k", b"cd")
    assert table.values[b"k"] is growing
    assert table.apply(protocol.GET, b"k", b"")[0] is table.apply(protocol.GET, b"k", b"")[0]


@pytest.mark.parametrize(
    "step",
    [
        ("CANCEL", b"", N(1)),
        ("ADD", b"", bytes(7)),
        ("WAIT", b"", K[:-1]),
        ("COMPARE_SET", b"", K),
        ("MULTI_SET", b"", K),
    ],
)
def test_a_malformed_request_is_a_protocol_error(step):
    with pytest.raises(ProtocolError):
        run(step)


def events(*pairs):
    return [
        (pipe, time if time is None else time.to_bytes(8, "little") + b"!") for pipe, time in pairs
    ]


@pytest.mark.parametrize(
    ("early", "late", "due", "deferred"),
    [
        ([("a", 5), ("a", 4)], [("a", 1)], [("a", 5), ("a", 4)], [("a", 1)]),
        (
            [("b", 2)],
            [("a", 1), ("a", 10), ("c", 11)],
            [("a", 1), ("b", 2), ("a", 10)],
            [("c", 11)],
        ),
        (
            [("a", 99), ("b", 0), ("c", None), ("d", 9)],
            [],
            [("d", 9), ("a", 99), ("b", 0), ("c", None)],
            [],
        ),
        (
            [],
            [("a", 0), ("b", None), ("c", 2**64 - 2)],
            [],
            [("c", 2**64 - 2), ("a", 0), ("b", None)],
        ),
    ],
)
def test_requests_run_in_the_order_of_their_times_up_to_the_sweep(early, late, due, deferred):
    assert order_requests(events(*early), 10, events(*late)) == (events(*due), events(*deferred))


def test_arguments_are_converted_or_refused():
    for data in ("é", b"\xc3\xa9", bytearray(b"\xc3\xa9"), memoryview(b"\xc3\xa9")):
        converted = arguments.to_bytes(data)
        assert (converted, type(converted)) == (b"\xc3\xa9", bytes)
        with pytest.raises(TypeError, match="expected a list"):
            arguments.each_to_bytes(data)
    with pytest.raises(TypeError, match="not int"):
        arguments.to_bytes(1)
    for inside, outside in ((TOP - 1, TOP), (-TOP, -TOP - 1)):
        assert arguments.to_integer(inside) == N(inside)
        with pytest.raises(OverflowError):
            arguments.to_integer(outside)
    timeouts = [None, -1, 2, datetime.timedelta(minutes=1)]
    assert list(map(arguments.to_seconds, timeouts)) == [math.inf, 0, 2, 60]
    with pytest.raises(ValueError, match="NaN"):
        arguments.to_seconds(math.nan)
