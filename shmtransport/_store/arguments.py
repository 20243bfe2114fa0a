"""What callers pass, checked and made ready for the wire."""

import math
import operator
from collections.abc import Iterable
from datetime import timedelta

from shmtransport._store.protocol import INTEGER

Data = str | bytes | bytearray | memoryview


def to_bytes(data: Data) -> bytes:
    if isinstance(data, str):
        return data.encode()
    if type(data) is bytes:
        return data
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    raise TypeError(f"keys and values are str or bytes, not {type(data).__name__}")


def each_to_bytes(items: Iterable[Data]) -> list[bytes]:
    if isinstance(items, Data):
        raise TypeError(f"expected a list, such as [{items!r}]")
    return [to_bytes(item) for item in items]


def to_integer(value: int) -> bytes:
    if not -(1 << 63) <= operator.index(value) < 1 << 63:
        raise OverflowError(f"{value} does not fit in a 64-bit integer")
    return INTEGER.pack(value)


def to_seconds(timeout: float | timedelta | None) -> float:
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if timeout is None:
        return math.inf
    if math.isnan(timeout):
        raise ValueError("timeout must be None or a number of seconds, not NaN")
    return max(float(timeout), 0.0)
