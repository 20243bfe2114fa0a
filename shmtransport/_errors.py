"""What can go wrong. A deadline that passes raises the built-in TimeoutError."""

from shmtransport._selection import Selection


class TransportError(Exception):
    """The base of this library's errors."""


class PeerClosedError(TransportError):
    """The other end closed the pipe. Everything that it sent can be received first."""


class PeerDiedError(TransportError):
    """The other end went away without closing the pipe."""


class NoTransportError(TransportError):
    """No allowed transport works between the two ends. `selection` has every reason."""

    def __init__(self, message: str, selection: Selection | None = None) -> None:
        super().__init__(message)
        self.selection = Selection(selection or ())


class ProtocolError(TransportError):
    """The other end is not a compatible shmtransport, or the connection was damaged."""


class AuthenticationError(TransportError):
    """One end does not trust the other."""


class ClosedError(TransportError, ValueError):
    """This end is closed, or belongs to the parent process.

    A closed file raises ValueError too, and `selectors` relies on that to unregister one.
    """


class BusyError(TransportError):
    """Another thread is already using this direction of the pipe."""


class MessageTooLargeError(TransportError):
    """The message is above `max_message_bytes`. Nothing was sent."""


class MismatchError(TransportError):
    """The ranks of a group disagree on the operation, the dtype or a count. Nothing was done."""


class BufferTooSmallError(TransportError):
    """The next message takes `needed` bytes. It is still there for the next receive."""

    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


# Tracebacks and pickles then use the public names, which do not move.
for _each in (TransportError, *TransportError.__subclasses__()):
    _each.__module__ = "shmtransport"
