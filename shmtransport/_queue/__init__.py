"""One-to-many broadcast."""

from shmtransport._queue.handle import Handle
from shmtransport._queue.queue import MessageQueue

__all__ = ["Handle", "MessageQueue"]
