"""Checks on the buffers that callers pass to a group."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from shmtransport import _native

if TYPE_CHECKING:
    from shmtransport._native import Buffer

DTYPE_BYTES = 16


def as_bytes(buffer: Buffer, *, writable: bool = False) -> memoryview:
    """Return a flat view of a buffer's bytes, or raise if a group cannot use the buffer."""
    view = memoryview(buffer)  # type: ignore[arg-type]
    if not view.c_contiguous:
        raise ValueError("a buffer must be C-contiguous; pass a contiguous copy")
    _native.check_values(view)
    if writable and view.readonly:
        raise TypeError("a buffer that receives must be writable")
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def dtype_of(given: str | None, *arguments: Any) -> str:
    """Return the dtype that was `given`, or else the one that all the buffers have.

    Each argument is a buffer, a list of buffers, or None. The name is cut to `DTYPE_BYTES`.
    """
    if not isinstance(given, str | None):
        raise TypeError(f'dtype must be a name such as "float32", not {given!r}')
    if given:
        return given.encode("ascii")[:DTYPE_BYTES].decode()
    found = set()
    for argument in arguments:
        for buffer in argument if isinstance(argument, list | tuple) else [argument]:
            if buffer is not None:
                try:
                    found.add(_native.dtype_of(buffer))
                except TypeError:  # such a format can be copied, though not reduced
                    as_bytes(buffer)
                    found.add(ascii(memoryview(buffer).format)[:DTYPE_BYTES])
    if len(found) != 1:
        raise TypeError(f"the buffers must have one dtype, not {sorted(found)}; or pass dtype=")
    return found.pop()
