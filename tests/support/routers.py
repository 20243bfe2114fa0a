"""Rank 0's router, whose thread a test runs. The test plays ranks 1 and 2."""

import contextlib
import struct
from unittest import mock

from shmtransport._group.p2p import router
from shmtransport._group.p2p.router import PostedReceive, Router
from shmtransport._options import Deadline
from shmtransport._os import cgroup
from shmtransport._os.tasks import Task
from support.fakes import HeldThreads, IdleError, pipe_pair

USER, ABORT, LEFT_OPEN = 1, 2, 3
MIB, ENVELOPE, OVERHEAD = 1 << 20, 16, 256


def frame(kind, tag, content=b""):
    return struct.pack("<Qq", kind, tag) + content


def content(message):
    return bytes(message.content)


class Ranks:
    def __init__(self, monkeypatch):
        self.threads = HeldThreads(monkeypatch, router)
        pairs = {1: pipe_pair(4 * MIB), 2: pipe_pair(4 * MIB)}
        self.pipes, self.peers = ({n: pair[end] for n, pair in pairs.items()} for end in (0, 1))
        self.router = Router(0, self.pipes, ["zero", "one", "two"])
        self._poller, self.router._poller = (
            self.router._poller,
            mock.Mock(wraps=self.router._poller),
        )
        self.router._poller.wait, self.waits = self._wait, []
        self.router.changed = mock.Mock(wraps=self.router.changed)
        self.has_memory = mock.Mock(return_value=True)
        monkeypatch.setattr(cgroup, "may_buffer", self.has_memory)

    def _wait(self, timeout):
        self.waits.append(timeout)
        if len(self.waits) > 8:
            raise IdleError
        return self._poller.wait(0)

    def run(self):
        self.waits.clear()
        with contextlib.suppress(IdleError):
            self.threads[0]()

    def arrives(self, peer, size=0, tag=0):
        """Send a frame of that size beyond its envelope, and return whether the router reads it."""
        self.peers[peer].send(frame(USER, tag, bytes(size)), 0)
        self.run()
        return self.has_read(peer)

    def has_read(self, peer):
        return self.pipes[peer].stats.messages_received == self.peers[peer].stats.messages_sent

    def receive(self, source, tag=0, timeout=0):
        return self.router.receive((USER, tag, source), content, Deadline(timeout))

    def post(self, source, tag=0):
        task = Task()
        return task, self.router.post((USER, tag, source), PostedReceive(task, content))

    def ends(self, peer, how):
        match how:
            case "closes":
                self.peers[peer].close()
            case "dies":
                self.peers[peer]._abort()
            case "exits":
                self.peers[peer].send(frame(LEFT_OPEN, 0))
        self.run()
