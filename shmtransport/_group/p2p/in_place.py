"""Reads a large message straight into the buffer of its receive, and not through the heap.

The sender puts an announcement before the data, so the router can find the receive first.
"""

from dataclasses import dataclass
from typing import NamedTuple

from shmtransport._pipe.pipe import Pipe

_MAX_GRACE_SECONDS = 0.002
_HEAP_BYTES_PER_SECOND = 4e9
_STALL_SECONDS, _SLOWEST_BYTES_PER_SECOND = 0.02, 5e8


class Announcement(NamedTuple):
    """A message's tag and header, and the size of the data that follows in a frame of its own."""

    tag: int
    header: memoryview
    size: int

    @property
    def grace_seconds(self) -> float:
        """How long to wait for a late receive: about the time that the heap would cost."""
        return min(self.size / _HEAP_BYTES_PER_SECOND, _MAX_GRACE_SECONDS)


@dataclass
class Destination:
    """The buffer of a receive from one rank, and the header that its message must have."""

    header: bytes
    buffer: memoryview
    is_filled: bool = False

    def fits(self, announced: Announcement) -> bool:
        """Return whether that message may be read into the buffer."""
        return (bytes(announced.header), announced.size) == (self.header, len(self.buffer))

    def fill(self, pipe: Pipe) -> bytes | None:
        """Read the data. If its send was abandoned, return the frame that came instead.

        A sender that stalls must not hold up the other ranks, so the read has a timeout. The pipe
        then keeps what has arrived, and the message goes through the heap after all.
        """
        size = len(self.buffer)
        try:
            count = pipe.recv_into(self.buffer, _STALL_SECONDS + size / _SLOWEST_BYTES_PER_SECOND)
        except TimeoutError:
            return None
        self.is_filled = count == size
        return None if self.is_filled else bytes(self.buffer[:count])
