"""Streams a container's output to a log file of bounded size."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

HEAD_BYTES, TAIL_BYTES = 128 << 20, 1 << 20


def copy_head_and_tail(chunks: Iterable[bytes], path: Path) -> None:
    """Write the first HEAD_BYTES and last TAIL_BYTES to `path`, and note how much was dropped."""
    tail, total = bytearray(), 0
    with path.open("wb", buffering=0) as file:
        with contextlib.suppress(OSError, ValueError):  # another thread closed the stream
            for chunk in chunks:
                head_left = max(0, HEAD_BYTES - total)
                file.write(chunk[:head_left])
                tail += chunk[head_left:]
                del tail[:-TAIL_BYTES]
                total += len(chunk)
        if (dropped := total - HEAD_BYTES - len(tail)) > 0:
            file.write(f"\n[{dropped} bytes of output are left out here]\n".encode())
        file.write(tail)
