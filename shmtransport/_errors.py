"""The library's exceptions. A timeout raises the built-in `TimeoutError` instead."""

from shmtransport._selection import Selection


class TransportError(Exception):
    """The base of this library's errors."""


class PeerClosedError(TransportError, EOFError):
    """The peer finished and closed its end. Everything that it sent has been received.

    It is an EOFError, as in `multiprocessing`. `PeerDiedError` is not, so that a loop which ends on
    EOFError never takes half of the data for all of it.
    """


class PeerDiedError(TransportError):
    """The peer died, failed or exited without closing. What it had sent is received first."""


class NoTransportError(TransportError):
    """No allowed transport works between the two ends.

    Attributes:
        selection: Each transport that was tried, with the reason why it failed.
    """

    def __init__(self, message: str, selection: Selection | None = None) -> None:
        super().__init__(message)
        self.selection = Selection(selection or ())


class ProtocolError(TransportError):
    """The peer is not a compatible release, or the ring or the stream was damaged."""


class AuthenticationError(TransportError):
    """One end does not trust the other: their keys differ, or a key is missing."""


class ClosedError(TransportError, ValueError):
    """This end is closed, or belongs to the parent process.

    A closed file raises ValueError too, and `selectors` relies on that to unregister one.
    """


class BusyError(TransportError):
    """Another thread, or the call that a signal interrupted, is already using this object."""


class MessageTooLargeError(TransportError):
    """The message is above `max_message_bytes`. Nothing was sent."""


class MismatchError(TransportError):
    """The ranks of a group disagree on a call, or two processes claim one rank.

    A call that raises it has changed no buffer, and the group stays usable.
    """


class BufferTooSmallError(TransportError):
    """The next message does not fit in the buffer. It stays there for the next receive.

    Attributes:
        needed: The size of the message, in bytes.
    """

    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


# Tracebacks and pickles then use the public names, which do not move.
for _each in (TransportError, *TransportError.__subclasses__()):
    _each.__module__ = "shmtransport"
