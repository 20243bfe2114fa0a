"""Messages of gigabytes that take almost no memory to send, and each way to receive one."""

import mmap
import pickle

import numpy as np
import pytest

from shmtransport import BufferTooSmallError
from support import in_thread

# Lengths that do not fit in a signed and in an unsigned 32-bit integer, with odd tails.
ABOVE_2_GIB, ABOVE_4_GIB = (2 << 30) + 4099, (4 << 30) + 4099
TIMEOUT = 100
_MARK_EVERY = (16 << 20) + 1
_PIECE = 1 << 20


def zeros(length):
    """Return writable memory whose pages cost nothing until they are written."""
    memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def marked(length):
    """Return zeros with scattered marks that hold their own offset, so that a shift shows."""
    message = zeros(length)
    for offset in [*range(0, length - 8, _MARK_EVERY), length - 8]:
        message[offset : offset + 8] = (~offset).to_bytes(8, signed=True)
    return message


def assert_same(received, sent):
    """A plain `==` would be slow, and pytest would try to print the difference."""
    got, wanted = np.frombuffer(received, np.uint8), np.frombuffer(sent, np.uint8)
    assert got.size == wanted.size
    for start in range(0, got.size, _PIECE):
        if not np.array_equal(got[start : start + _PIECE], wanted[start : start + _PIECE]):
            pytest.fail(f"the bytes differ in the MiB from offset {start}")


def _recv(pipe, length):
    return pipe.recv(TIMEOUT)


def _recv_into(pipe, length):
    target = zeros(length + 2)[1:]
    assert pipe.recv_into(target, TIMEOUT) == length
    return target[:length]


def _recv_into_after_a_refusal(pipe, length):
    """The message then comes from the pipe's own memory, and not from the ring or the socket."""
    with pytest.raises(BufferTooSmallError) as refusal:
        pipe.recv_into(zeros(length - 1), TIMEOUT)
    needed = refusal.value.needed
    assert needed == length
    return _recv_into(pipe, length)


def _recv_object(pipe, length):
    return pipe.recv_object(TIMEOUT)


def _recv_view(pipe, length):
    with pipe.recv_view(TIMEOUT) as view:
        return view[:]


RECEIVES = {
    receive.__name__[1:]: receive
    for receive in (_recv, _recv_into, _recv_into_after_a_refusal, _recv_object, _recv_view)
}


def check_pipe(pipes, call, length):
    """Send a message of that length, and then a short one. Receive the first with that call."""
    near, far = pipes
    message = marked(length)

    def send():
        if call == "recv_object":
            near.send_object(pickle.PickleBuffer(message), TIMEOUT)
        elif call == "recv_view":
            with near.reserve(length, TIMEOUT) as view:
                view[:] = message
        else:
            near.send(message, TIMEOUT)
        near.send(b"next", TIMEOUT)

    with in_thread(send) as sending:
        assert_same(RECEIVES[call](far, length), message)
        assert far.recv(TIMEOUT) == b"next"
        sending.result()
    assert near.stats.bytes_sent == far.stats.bytes_received > length
