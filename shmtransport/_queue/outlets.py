"""Where the writer's messages go: a ring with its readers, or one reader's pipe."""

import abc
import logging
import select
import socket

from shmtransport import _native
from shmtransport._errors import TransportError
from shmtransport._options import DEFAULT_MAX_MESSAGE_BYTES
from shmtransport._queue.failures import QueuePipe, failure

_log = logging.getLogger("shmtransport")


class Outlet(abc.ABC):
    end: _native.Fanout | QueuePipe
    pump: object = None  # stands for the thread that is sending what it is behind with
    broken = False

    @property
    def sent(self) -> int:
        """The end's own count, which is right wherever Ctrl-C lands."""
        return self.end._counters()[0]

    @abc.abstractmethod
    def loss(self) -> Exception | None:
        """The error for a reader that is gone."""

    @abc.abstractmethod
    def holding(self, most_unread: int) -> list[str]:
        """The readers that are known to have more than that many sent messages to take."""

    @abc.abstractmethod
    def close(self, timeout: float, *, goodbye: bool) -> None:
        """Without a goodbye, the readers see a death, and so know that they lack something."""


class _Fanout(_native.Fanout):
    peers: list[str]

    def _failure(self, problem: str, amount: int) -> Exception:
        return failure(problem, " and ".join(self.peers))


class RingOutlet(Outlet):
    end: _Fanout

    def __init__(self, mapping: _native.Mapping) -> None:
        self.end = _Fanout(mapping, DEFAULT_MAX_MESSAGE_BYTES)
        self._peers = self.end.peers = []
        self._sockets: list[socket.socket] = []
        self._cut_off: Exception | None = None

    def seat(self, side: int, peer: str, sock: socket.socket) -> None:
        self._peers.append(peer)
        self._sockets.append(sock)
        self.end._seat(side)

    def _survey(self) -> list[tuple[str, str | None, int]]:
        return [
            (peer, *found) for peer, found in zip(self._peers, self.end._survey(), strict=False)
        ]

    def loss(self) -> Exception | None:
        if self._cut_off:
            return self._cut_off
        survey = self._survey()
        if gone := [(peer, problem) for peer, problem, _ in survey if problem]:
            # One that died is the likely reason why others left.
            problem = min((problem for _, problem in gone), key="peer-closed".__eq__)
            return failure(problem, " and ".join(peer for peer, its in gone if its == problem))
        return None

    def look_for_hang_ups(self) -> None:
        """A reader whose socket closed with no mark in the ring may be alive, or not. The ring
        can neither wait for it nor pass over it."""
        poller = select.poll()
        for sock in self._sockets:
            poller.register(sock, select.POLLRDHUP)
        hung_up = dict(poller.poll(0))
        for (peer, problem, _), sock in zip(self._survey(), self._sockets, strict=False):
            if sock.fileno() in hung_up and not problem:
                self._cut_off, self.broken = failure("peer-died", peer), True
        if self._cut_off:
            self.end._abort()
            raise self._cut_off

    def holding(self, most_unread: int) -> list[str]:
        survey = self._survey()
        return [peer for peer, problem, unread in survey if unread > most_unread and not problem]

    def close(self, timeout: float, *, goodbye: bool) -> None:
        for peer, problem, unread in [] if self.broken else self._survey():
            if problem == "peer-died" and unread:
                _log.warning("%s", failure("unread", peer))
        if goodbye:
            self.end._close(timeout)
        self.end._abort()
        for sock in self._sockets:
            sock.close()


class PipeOutlet(Outlet):
    end: QueuePipe

    def __init__(self, pipe: QueuePipe) -> None:
        self.end = pipe

    def loss(self) -> Exception | None:
        try:
            if self.end.poll(0):  # readers send nothing
                self.end.recv(0)
                return failure("corrupt", self.end.peer)
        except TransportError as error:
            return error
        return None

    def holding(self, most_unread: int) -> list[str]:
        return [self.end.peer] if most_unread < 0 else []

    def close(self, timeout: float, *, goodbye: bool) -> None:
        try:
            if goodbye:
                self.end.close(timeout)
        except TransportError as error:
            _log.warning("%s", error)
        finally:
            self.end._abort()
