"""What `Endpoint` adds to the core's channels: arguments, deadlines, signals and the GIL."""

import contextlib
import ctypes
import errno
import math
import mmap
import os
import pickle
import select
import socket
import subprocess
import sys
from unittest import mock

import pytest

from shmtransport import _native
from support.intercept import (
    calls_to,
    failing_with,
    intercepted,
    interrupted_at,
    short_of_memory,
)
from support.native import End, ProblemError, mappings, raises, rings, streams

KIB, MIB, MS = 1 << 10, 1 << 20, 10**6
LONG = bytes(range(250)) * 20  # longer than a ring of 4 KiB


def is_readable(end):
    return bool(select.select([end], [], [], 0)[0])


def test_arguments_go_by_position_or_by_name():
    near, far = rings()
    assert near.send(timeout=0, buffer=b"a") is None
    assert near._send_parts(buffers=(b"b", b"c")) is None
    assert near._offer((b"d",), timeout=0) is True
    assert far.poll(timeout=None) is True
    assert far.recv(timeout=0) == b"a"
    assert far.recv_into(timeout=0, buffer=bytearray(2)) == 2
    assert (near._counters(), far._counters()) == ((3, 4, 0, 0, 0), (0, 0, 2, 3, 0))
    assert near._progress() == 4


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("send(b'', 0, 0)", r"send\(\) takes at most 2 arg"),
        ("recv(0, 0)", r"recv\(\) takes at most 1 arg"),
        ("send(timeout=0)", "needs the argument 'buffer'"),
        ("send(b'', buffer=b'')", "repeated argument 'buffer'"),
        ("send(b'', 0, timeout=0)", "repeated argument 'timeout'"),
        ("send(b'', other=0)", "repeated argument 'other'"),
        ("recv(buffer=0)", "repeated argument 'buffer'"),
        ("_recv_object('1')", "real number"),
        ("_close('1', True)", "real number"),
        ("_close()", "2 arguments"),
        ("_send_parts((b'', 1))", "bytes-like"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(call, words):
    near, far = rings()
    with pytest.raises(TypeError, match=words):
        eval(f"near.{call}")
    near.send(b"next")
    assert far.recv(0) == b"next"


@pytest.mark.parametrize("is_detached", [False, True])
def test_ctrl_c_while_it_takes_the_socket_leaks_no_descriptor(is_detached):
    class Interrupted(socket.socket):
        def detach(self):
            if is_detached:
                super().detach()
            raise KeyboardInterrupt

    near, far = socket.socketpair()
    with far:
        with Interrupted(fileno=near.detach()) as sock, pytest.raises(KeyboardInterrupt):
            End(sock, False, None, 1)
        assert far.recv(1, socket.MSG_DONTWAIT) == b""


def test_an_endpoint_needs_a_socket_and_an_unused_mapping():
    (mapping,) = mappings(4096, 1, 0)
    with pytest.raises(TypeError, match="fileno"):
        End(None, False, mapping, 1)
    mapping.close()
    with socket.socket() as sock, pytest.raises(TypeError, match="pipes come from"):
        End(sock, False, mapping, 1)
    with pytest.raises(SystemError):
        rings()[0]._send_parts([b""])


CALLS = [
    *("send(b'')", "_offer(())", "recv()", "recv_into(bytearray())", "_recv_object()", "poll()"),
    *("fileno()", "_peek()", "_progress()", "_detach()"),
]


@pytest.mark.parametrize("call", CALLS)
def test_a_closed_end_refuses(call):
    near, _ = rings()
    assert not near._is_closed()
    near._abort()
    assert near._is_closed()
    with raises("closed", 0):
        eval(f"near.{call}")


@pytest.mark.parametrize(
    ("waiting", "second", "problem"),
    [
        ("send(LONG, 0.001)", "send(b'')", "busy-sending"),
        ("send(LONG, 0.001)", "_detach()", "busy-sending"),
        ("recv(0.001)", "recv()", "busy-receiving"),
        ("recv(0.001)", "_detach()", "busy-receiving"),
    ],
)
def test_a_direction_takes_one_call_at_a_time(clock, waiting, second, problem):
    names, found = dict(zip(("near", "far"), rings(4096), strict=True), LONG=LONG), []

    def call_again():
        try:
            eval(f"near.{second}", names)
        except ProblemError as error:
            found.append(error.args)

    clock.on_sleep = call_again
    with pytest.raises(ProblemError, match="timeout"):
        eval(f"near.{waiting}", names)
    assert found == [(problem, 0)]


def test_errors_carry_the_size():
    near, far = rings(4096)
    with raises("send-timeout", len(LONG)):
        near._send_parts((LONG[:7], LONG[7:]), 0)
    with raises("receive-timeout", 0):
        far.recv(0)
    with raises("too-large", (1 << 30) + 1):
        near._offer((mmap.mmap(-1, 1 << 30), b"1"))
    far._abort()
    with raises("peer-died", 0):
        near._offer(())
    near, far = streams()
    with intercepted("sendmsg", failing_with(errno.EFAULT)), pytest.raises(OSError, match="Bad ad"):
        near.send(b"")


@pytest.mark.parametrize("pair", [rings, streams])
@pytest.mark.parametrize(
    ("timeout", "sleeps"), [(-1, []), (0, []), (0.01, [10]), (0.06, [25, 25, 10])]
)
def test_a_wait_lasts_its_timeout_in_intervals_of_25_ms(clock, pair, timeout, sleeps):
    _near, far = pair()
    with raises("receive-timeout"):
        far.recv(timeout)
    assert [round(each / MS) for each in clock.sleeps if each] == sleeps
    # Only the first interval of a ring yields, because the pipe has then been idle.
    assert clock.yields == (4 if sleeps and pair is rings else 0)


@pytest.mark.parametrize("timeout", [None, 1e9, math.inf])
def test_a_wait_may_have_no_limit(clock, timeout):
    near, far = rings()

    def arrive_in_a_century():
        clock.now += 10**18
        if len(clock.sleeps) == 4:
            near.send(b"late")

    clock.on_sleep = arrive_in_a_century
    assert far.recv(timeout) == b"late"


def test_a_poll_does_not_spin_or_wait_unless_it_is_asked_to(clock):
    _near, far = rings()
    clock.tick = 1
    began = clock.now
    assert far.poll() is False
    assert clock.now - began < 10
    clock.tick = 1000
    for wait in (lambda: far.poll(0.001), lambda: far.poll(timeout=0.001)):
        clock.sleeps.clear()
        assert not wait()
        assert len(clock.sleeps) == 1


def test_a_message_that_comes_during_the_spin_needs_no_release_of_the_gil(clock):
    near, far = rings()
    clock.on_reading = lambda: near.send(b"soon")
    assert calls_to("PyEval_SaveThread", far.recv) == 0


@pytest.mark.parametrize("size", [64 * KIB, 64 * KIB + 1])
def test_the_gil_is_released_for_copies_above_64_kib(size):
    (near, far), buffer = rings(), bytearray(size)
    for call in (
        (near.send, buffer),
        (far.recv,),
        (near._send_parts, (buffer[:5], buffer[5:])),
        (far.poll,),
        (far.recv_into, buffer),
    ):
        assert calls_to("PyEval_SaveThread", *call) == (size > 64 * KIB)


def test_a_stream_that_moves_is_spun_for_and_only_an_idle_send_is_logged(clock):
    near, far = rings(4096)
    with raises("send-timeout"):
        near.send(LONG, 0.06)
    assert (near.loggers, near.logs) == (1, 3)
    assert not near._offer((LONG,), 0.06)
    assert near.logs == 3

    near, far = rings(4096)
    clock.on_reading, clock.tick, clock.yields = far.poll, MS, 0
    near.send(LONG * 40)
    clock.on_reading = object
    assert (near.logs, clock.yields, far.recv(0)) == (0, 0, LONG * 40)


@pytest.mark.parametrize("failing", ["log", "_wait_logger"])
def test_an_error_from_the_logger_abandons_the_send(clock, failing):
    near, far = rings(4096)
    with mock.patch.object(near, failing, side_effect=KeyError), pytest.raises(KeyError):
        near.send(LONG)
    assert not far.poll()
    near.send(b"next")
    assert far.recv(0) == b"next"


@pytest.mark.parametrize("pair", [lambda: rings(4096), streams])
def test_a_send_that_has_waited_looks_for_signals_just_before_it_commits(clock, pair):
    (near, far), message = pair(), LONG * (1 if pair is not streams else 60)
    clock.on_sleep = far.poll
    with interrupted_at(1), pytest.raises(KeyboardInterrupt):
        near.send(message)
    clock.on_sleep = object
    assert not far.poll()
    assert calls_to("PyErr_CheckSignals", near.send, b"next") <= 2
    assert far.recv(0) == b"next"


def test_a_signal_ends_a_sleep_at_once(clock):
    _near, far = streams()
    with intercepted("ppoll", failing_with(errno.EINTR)) as polls, interrupted_at(1):
        with pytest.raises(KeyboardInterrupt):
            far.recv()
        assert polls.calls == 1


@pytest.mark.parametrize("size", [0, 5, 100 * KIB])
@pytest.mark.parametrize("check", [1, 2])
@pytest.mark.parametrize("call", ["recv", "recv_into", "_recv_object", "poll"])
def test_ctrl_c_at_any_check_keeps_the_message(size, check, call):
    near, far = rings()
    message = pickle.dumps(os.urandom(size)) if size else b""
    near.send(message)
    near.send(b"next")
    if check == 2:
        far.poll()
    arguments = [bytearray(len(message))] * (call == "recv_into")
    with interrupted_at(1), contextlib.suppress(KeyboardInterrupt):
        getattr(far, call)(*arguments)
        assert check == 2
        assert call in ("recv", "poll")  # which have nothing more to do
    if (check, call) != (2, "recv"):
        assert far._peek() == 0
        assert far.recv(0) == message
    assert (far._peek(), far.recv(0), far._peek()) == (4, b"next", None)


def test_an_object_is_unpickled_once_and_its_own_error_consumes_it():
    near, far = rings()
    for value in (Counted(), 5):
        near.send(pickle.dumps(value))
    near.send(b"not a pickle")
    assert far.poll()
    with interrupted_at(1), pytest.raises(KeyboardInterrupt):
        far._recv_object()
    assert (far._recv_object(), far._recv_object()) == (0, 5)
    with pytest.raises(pickle.UnpicklingError):
        far._recv_object()
    near.send(b"\0raw")
    block = far._recv_object(0)
    assert (block, block.readonly) == (b"\0raw", False)


class Counted:
    def __reduce__(self):
        return next_number, ()


NUMBERS = iter(range(2))


def next_number():
    return next(NUMBERS)


def test_recv_into_allocates_only_for_a_message_that_it_has_to_keep():
    near, far = rings(4096)
    near.send(b"fits")
    assert calls_to("PyBytes_FromStringAndSize", far.recv_into, bytearray(4)) == 0
    assert not near._offer((LONG,), 0)
    with raises("receive-timeout"):
        far.recv_into(bytearray(len(LONG)), 0)
    assert far._pending_bytes() == len(LONG)
    with raises("busy-receiving"):
        far._detach()
    assert near._offer((LONG,), 0)
    with raises("buffer-too-small", len(LONG)):
        far.recv_into(bytearray(len(LONG) - 1), 0)
    assert (far.recv(0), far._pending_bytes()) == (LONG, 0)


def test_a_message_of_which_only_the_header_has_come_is_not_kept():
    first, second = socket.socketpair()
    with first, second:
        far = End(second, False, None, 9)
        first.send(b"shmt.msg\3" + bytes(7))
        with raises("receive-timeout"):
            far.recv_into(bytearray(3), 0)
        assert far._pending_bytes() == 0


def test_without_memory_a_receive_keeps_the_message_or_closes():
    near, far = rings(4096)
    assert not near._offer((LONG,), 0)
    with short_of_memory() as countdown:
        countdown.value = 1
        with pytest.raises(MemoryError):
            far.recv(0)
        countdown.value = 1
        with raises("buffer-too-small", len(LONG)):
            far.recv_into(bytearray(1), 0)
        countdown.value = 1
        with pytest.raises(MemoryError):
            far.recv_into(bytearray(len(LONG)), 0)
    assert far._is_closed()


def test_a_close_frees_the_message_that_was_kept_even_during_a_receive(clock):
    for during_a_receive in (False, True):
        near, far = rings(4096)
        assert not near._offer((LONG,), 0)
        assert not far.poll()
        if during_a_receive:
            with (
                intercepted("PyErr_CheckSignals", lambda *_, far=far: far._abort() or 0),
                raises("closed"),
            ):
                far.recv()
        else:
            far._abort()
        assert far._pending_bytes() == 0
    assert len(clock.sleeps) == 1


@pytest.mark.parametrize("size", [4 * MIB - 1, 4 * MIB, 7 * MIB])
def test_a_large_message_gets_the_huge_pages_that_lie_within_it(size):
    (near, far), advised = rings(8 * MIB), []
    near.send(mmap.mmap(-1, size))
    with intercepted("madvise", lambda start, length, *_: advised.append((start, length)) or 0):
        message = far.recv()
    start = ctypes.cast(message, ctypes.c_void_p).value
    first, end = start + -start % (2 * MIB), (start + size) // (2 * MIB) * 2 * MIB
    assert advised == [(first, end - first)] * (size >= 4 * MIB)


def test_the_descriptor_is_armed_once_it_has_been_asked_for():
    near, far = rings()
    near.send(b"one")
    assert far.poll()
    assert calls_to("epoll_create1", far.poll) == 0
    assert is_readable(far)
    far.recv()
    assert not is_readable(far)
    assert calls_to("recv", far.fileno) == 0
    with (
        intercepted("epoll_create1", failing_with(errno.EMFILE)),
        pytest.raises(OSError, match="open files"),
    ):
        near.fileno()


def test_a_close_pauses_for_longer_and_longer_and_can_be_resumed(clock):
    first, second = socket.socketpair()
    with first, second, intercepted("ioctl", has_unacknowledged_bytes):
        near = End(first, True, None, 9)
        near.send(b"sent")
        clock.tick = 0
        with interrupted_at(3), pytest.raises(KeyboardInterrupt):
            near._close(None, True)
        assert (clock.sleeps, near.logs) == ([MS, 1_010_000, 1_020_100], 2)
        assert not near._is_closed()
        clock.on_sleep = lambda: setattr(clock, "now", clock.now + 10**9)
        with raises("close-timeout", 0):
            near._close(5, False)
        assert clock.sleeps[-2:] == [25 * MS] * 2
        assert near._is_closed()
        assert second.recv(99).endswith(b"shmt.bye" + bytes(8))
        assert second.recv(1, socket.MSG_DONTWAIT) == b""


def has_unacknowledged_bytes(_socket, _request, count, *_):
    ctypes.c_int.from_address(count).value = 100
    return 0


@pytest.mark.parametrize("ending", ["abort", "drop"])
def test_an_interrupted_close_is_ended_by_an_abort_or_a_drop(clock, ending):
    first, second = socket.socketpair()
    with first, second, intercepted("ioctl", has_unacknowledged_bytes):
        near = End(first, True, None, 9)
        near.send(b"sent")
        with interrupted_at(1), contextlib.suppress(KeyboardInterrupt):
            near._close(None, True)
        near = near._abort() or near if ending == "abort" else None
        second.recv(99)
        assert second.recv(1, socket.MSG_DONTWAIT) == b""


@pytest.mark.parametrize("reported", [False, True])
def test_a_close_reports_lost_messages_unless_a_call_has(reported):
    near, far = rings()
    near.send(b"unread")
    far._abort()
    with raises("peer-died") if reported else raises("unread", 0):
        near.recv() if reported else near._close(0, True)
    near._close(0, True)


def test_a_detached_channel_belongs_to_the_caller():
    near, far = rings()
    channel = near._detach()
    assert near._is_closed()
    del near
    assert not far.poll()
    version, *functions = (ctypes.c_long * 10).from_address(_native.API_ADDRESS)
    assert version == 1
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(functions[7])(channel)
    with raises("peer-died"):
        far.recv(0)


def test_the_last_status_to_be_given_is_that_of_the_exit():
    source = "from shmtransport._native import fail_at_exit as f; f(3); f(4); print(end='kept')"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, check=False)
    assert (done.returncode, done.stdout) == (4, b"kept")
