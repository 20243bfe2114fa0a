"""The frames on the pipe between two ranks, and the sending of a message as one or two of them."""

import struct
from typing import NamedTuple

from shmtransport._errors import BusyError
from shmtransport._options import Deadline
from shmtransport._os.locks import RLock
from shmtransport._pipe.pipe import Pipe

# The kinds of frame. ABORT says why its sender ended the group, and its tag stands for the error.
# LEFT_OPEN says that its sender is exiting, or has dropped the group, without having closed it.
# ANNOUNCEMENT has a large USER message's header and length. Its data follows with no envelope.
COLLECTIVE, USER, ABORT, LEFT_OPEN, ANNOUNCEMENT = range(5)

ENVELOPE = struct.Struct("<Qq")  # kind, tag
LENGTH_BYTES = 8
ANNOUNCED_FROM_BYTES = 256 << 10
MESSAGE_OVERHEAD_BYTES = 256  # roughly the memory that even an empty message takes


class ReceivedMessage(NamedTuple):
    """A message, without its envelope. If it was announced, `content` has only its header."""

    source: int
    content: memoryview
    data: memoryview | None = None

    @property
    def cost(self) -> int:
        """The bytes of memory that it takes."""
        return len(self.content) + len(self.data or b"") + MESSAGE_OVERHEAD_BYTES


class Sender:
    """Sends messages to one rank, and keeps an announcement and its data together."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._lock = RLock()
        self._is_sending = self._owes_data = False

    def send(
        self, kind: int, tag: int, deadline: Deadline, parts: tuple[bytes | memoryview, ...]
    ) -> None:
        """Send the parts as one message. The last of a USER message's parts is its data."""
        pipe, frame = self._pipe, (ENVELOPE.pack(kind, tag), *parts)
        with self._lock:
            if self._is_sending:
                raise BusyError("a signal handler cannot send while it interrupts a send")
            try:
                self._is_sending = True
                if self._owes_data:  # that send was abandoned, which an empty frame says
                    pipe.send(b"", deadline.left())
                if kind == USER and pipe.ring_bytes and len(frame[-1]) >= ANNOUNCED_FROM_BYTES:
                    self._owes_data, frame = True, parts[-1:]
                    length = len(parts[-1]).to_bytes(LENGTH_BYTES, "little")
                    announcement = ENVELOPE.pack(ANNOUNCEMENT, tag), *parts[:-1], length
                    pipe._send_parts(announcement, deadline.left())
                pipe._send_parts(frame, deadline.left())
                self._owes_data = False
            finally:
                self._is_sending = False
