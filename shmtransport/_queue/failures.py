"""A queue's errors in words."""

from shmtransport import _errors, _native
from shmtransport._pipe import Pipe


class CancelledError(_errors.ClosedError, RuntimeError):
    """vLLM's callers catch RuntimeError."""


_FAILURES: dict[str, tuple[type[Exception], str]] = {
    "peer-closed": (_errors.PeerClosedError, "{peer} shut the queue down"),
    "peer-died": (_errors.PeerDiedError, "{peer} died, or was cut off from the queue"),
    "peer-silent": (
        _errors.PeerDiedError,
        f"the host of {{peer}} has not answered for {_native.SILENCE_SECONDS} s",
    ),
    "unread": (_errors.PeerDiedError, "{peer} died before it had received every message"),
    "corrupt": (
        _errors.ProtocolError,
        "the queue with {peer} is corrupt: something else wrote to its memory or its socket",
    ),
    "closed": (CancelledError, "cancelled: the queue was shut down"),
    "forked": (
        _errors.ClosedError,
        "the queue belongs to the process that forked this one; use create_from_handle here",
    ),
    "busy-sending": (_errors.BusyError, "another call is enqueuing on this queue"),
    "busy-receiving": (_errors.BusyError, "another call is dequeuing from this queue"),
    "receive-timeout": (TimeoutError, "timed out: no whole message came from {peer}"),
    "close-timeout": (TimeoutError, "timed out: {peer} has not taken every message"),
}


def failure(problem: str, peer: str = "") -> Exception:
    kind, template = _FAILURES[problem]
    return kind(template.format(peer=peer))


class QueuePipe(Pipe):
    """A reader's end, or the writer's end for a reader on a socket."""

    @property
    def peer(self) -> str:
        return self._agreement.peer

    def _failure(self, problem: str, amount: int) -> Exception:
        return failure(problem, self.peer)
