"""A stream of seeded messages. Both ends pause at random, so the ring runs both full and empty."""

import mmap
import os
import pickle
import random
from collections.abc import Callable
from functools import partial
from typing import Any

from shmharness.adapter import Feature
from shmharness.container.control import under_test
from shmharness.container.control.interrupts import call_with_retry, state
from shmharness.container.control.pipe_ops import worker_state
from shmharness.container.payloads import as_pickle, payload
from shmharness.container.workloads.client import Stream
from shmharness.container.workloads.rank import random_pause

NAME = "the stream"
HUGE_BYTES = (4 << 30) + 12345
HUGE_SECONDS = 240.0
_SOCKET_BYTES = 200_000  # stands in for the ring's size when the pipe is a socket
_PICKLE_BYTES = 64  # more than pickling adds

_Reader = Callable[[float], Any]  # takes a timeout, and returns a message


def _capacity() -> int:
    return under_test.capacity(worker_state.pipe, _SOCKET_BYTES)


def send(seed: int, stop_file: str) -> None:
    """Send messages of up to twice the ring's size until the stop file appears.

    If sends can be cancelled, one in ten has a timeout so short that it may be abandoned partway.
    """
    stream, rng = Stream(worker_state.pipe, NAME), random.Random(seed)
    with stream.open("sending"):
        while not os.path.exists(stop_file):
            size = rng.randint(0, rng.choice([0, 200, 200, _capacity() // 4, 2 * _capacity()]))
            is_short = rng.random() < 0.1 and under_test.has(Feature.CANCEL_SEND)
            stream.send(payload(rng.getrandbits(32), size), 0.0005 if is_short else None)
            random_pause(rng)


def _receive_object(seconds: float) -> memoryview:
    """Return the pickle that `recv_object` has read."""
    try:
        return as_pickle(call_with_retry(worker_state.pipe.recv_object, seconds))
    except (pickle.UnpicklingError, EOFError) as error:  # its bytes are gone
        if isinstance(error, EOFError) and under_test.classify(error):
            raise
        where = "the message is damaged at offsets 0 to 6, or in its last byte"
        raise pickle.UnpicklingError(f"{where}: {error}") from error


def receive(seed: int) -> None:
    """Receive messages with a random mix of calls, until the pipe closes or fails."""
    stream, rng = Stream(worker_state.pipe, NAME), random.Random(seed)
    buffer = memoryview(bytearray(2 * _capacity() + _PICKLE_BYTES))
    pipe = worker_state.pipe
    readers: list[_Reader] = [partial(call_with_retry, pipe.recv)]
    if under_test.has(Feature.RECV_INTO):
        readers.append(lambda seconds: buffer[: call_with_retry(pipe.recv_into, buffer, seconds)])
    if state.is_enabled:
        readers.append(_receive_object)
    selecting = rng.random() < 0.35 and under_test.has(Feature.SELECT)
    if selecting:
        pipe.fileno()
    with stream.open("receiving"):
        while True:
            stream.receive(rng.choice(readers), selecting=selecting)
            random_pause(rng)


def _huge_message() -> memoryview:
    """Return over 4 GiB of pages, most of them untouched so that they cost no memory.

    Scattered markers reveal misplaced data.
    """
    message = mmap.mmap(-1, HUGE_BYTES, flags=mmap.MAP_PRIVATE)
    for offset in [*range(0, HUGE_BYTES - 8, 1_000_003), HUGE_BYTES - 8]:
        message[offset : offset + 8] = (offset + 1).to_bytes(8)
    return memoryview(message)


def send_huge() -> None:
    """Send a message of over 4 GiB, and then a small one."""
    stream = Stream(worker_state.pipe, NAME, HUGE_SECONDS)
    with stream.open("sending"):
        stream.send(_huge_message())
        stream.send(payload(0, 100))


def receive_huge() -> None:
    """Receive the messages of `send_huge`."""
    stream = Stream(worker_state.pipe, NAME, HUGE_SECONDS)
    with stream.open("receiving"):
        stream.receive(expected=_huge_message())
        while True:
            stream.receive()
