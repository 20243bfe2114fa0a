"""Sends that go on in the background, in the order in which they were made."""

import collections
import contextlib
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future

from shmtransport._options import Deadline
from shmtransport._threads import Thread


class Outbox:
    """For one rank. It has a thread only while something is in it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sends: collections.deque[tuple[Callable[[], None], Future[None]]] = (
            collections.deque()
        )

    def __bool__(self) -> bool:
        return bool(self._sends)

    def add(self, send: Callable[[], None]) -> Future[None]:
        future = Future[None]()
        future.set_running_or_notify_cancel()
        with self._lock:
            if not self._sends:
                Thread(self._run)
            self._sends.append((send, future))
        return future

    def await_empty(self, deadline: Deadline) -> bool:
        with contextlib.suppress(IndexError):
            return bool(futures.wait([self._sends[-1][1]], deadline.left()).done)
        return True

    def _run(self) -> None:
        with self._lock:
            is_last = not self._sends
        while not is_last:
            (send, future), error = self._sends[0], None
            try:
                send()
            except Exception as failure:
                error = failure
            with self._lock:
                self._sends.popleft()
                is_last = not self._sends
            future.set_exception(error) if error else future.set_result(None)
