"""Calls that run one at a time, in the order in which they were made."""

import concurrent.futures
import os
import queue
import threading
from collections.abc import Callable

from shmtransport._errors import ClosedError
from shmtransport._threads import Thread

Job = Callable[[], None]


class Worker:
    """Its thread starts with the first job that is submitted.

    The executors of the standard library would hold up the process's exit, where nothing could end
    a job that waits for a peer.
    """

    def __init__(self) -> None:
        # Held by whoever runs a job. A signal's handler gets past it, and the group refuses that.
        self.turn = threading.RLock()
        self.unfinished: set[concurrent.futures.Future[None]] = set()
        self._jobs: queue.SimpleQueue[tuple[Job, concurrent.futures.Future[None]] | None]
        self._jobs = queue.SimpleQueue()
        self._door = threading.Lock()
        self._thread: Thread | None = None
        self._stopped = False
        self._owner = os.getpid()

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._owner

    def run(self, job: Job) -> None:
        """On the caller's thread, unless earlier jobs have to end first."""
        if self.unfinished:
            self.submit(job).result()
        else:
            with self.turn:
                job()

    def submit(self, job: Job) -> concurrent.futures.Future[None]:
        if self.is_inherited:
            raise ClosedError("the process group belongs to the process that forked this one")
        future = concurrent.futures.Future[None]()
        future.set_running_or_notify_cancel()  # the other ranks count on it
        with self._door:
            if self._stopped:
                raise ClosedError("the process group has been destroyed")
            self._thread = self._thread or Thread(self._serve)
            self.unfinished.add(future)
            self._jobs.put((job, future))
        return future

    def stop(self) -> None:
        """Wait for the jobs that were submitted, and take no more."""
        if self.is_inherited:
            return
        with self._door:
            self._stopped = True
            thread, self._thread = self._thread, None
        if thread:
            self._jobs.put(None)
            thread.join()

    def _serve(self) -> None:
        while entry := self._jobs.get():
            self._finish(*entry)
            del entry  # or its tensors would live until the next job

    def _finish(self, job: Job, future: concurrent.futures.Future[None]) -> None:
        try:
            with self.turn:
                job()
        except Exception as error:
            self.unfinished.remove(future)
            future.set_exception(error)
        else:
            self.unfinished.remove(future)
            future.set_result(None)
