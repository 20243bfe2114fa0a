"""Tagged messages between any two ranks, over a pipe for each pair.

One thread receives whatever comes, so a send never waits for its receive, and two ranks that send
to each other cannot deadlock.
"""

import collections
import contextlib
import copy
import functools
import os
import struct
import threading
from concurrent.futures import Future
from typing import NamedTuple

from shmtransport import _errors, _native
from shmtransport._group.pigeonholes import Pigeonholes, Slot
from shmtransport._options import Deadline
from shmtransport._pipe import HASTY_CLOSE_SECONDS, Pipe
from shmtransport._threads import Thread

MOST_UNCLAIMED_BYTES = 256 << 20  # from one rank; beyond that, its sends wait
COLLECTIVE, USER, _NOTICE = range(3)

_ENVELOPE = struct.Struct("<Qq")  # kind, tag
_LETTER_BYTES = 256  # about what even an empty one takes to keep
_NOTICE_SECONDS = 0.02
_CAUSES = (_errors.PeerDiedError, _errors.PeerClosedError, TimeoutError, _errors.ProtocolError)


class Letter(NamedTuple):
    source: int
    content: memoryview


class Mail:
    def __init__(self, rank: int, pipes: dict[int, Pipe], names: list[str]) -> None:
        self.names = names
        self.endings: dict[int, Exception] = {}
        self._rank = rank
        self._pipes = pipes
        self._sending = {peer: threading.Lock() for peer in pipes}
        self._lock = threading.RLock()
        self._letters = Pigeonholes[Letter]()
        self._claims = Pigeonholes[Future[Letter]]()
        self._unclaimed: collections.Counter[int] = collections.Counter()
        self._paused: set[int] = set()
        self._owner = os.getpid()
        self._closed = False
        self._failure: Exception | None = None
        self._board = _native.Switchboard()
        for pipe in pipes.values():
            self._board.watch(pipe, True, False)
        self._thread = Thread(self._run) if pipes else None

    @property
    def is_open(self) -> bool:
        return not self._closed and os.getpid() == self._owner

    def check_open(self) -> None:
        if os.getpid() != self._owner:
            raise _errors.ClosedError("the group belongs to the process that forked this one")
        if self._closed:
            raise _errors.ClosedError("the group is closed")
        if self._failure:
            raise copy.copy(self._failure)

    def is_shared(self, peer: int) -> bool:
        return peer == self._rank or bool(self._pipes[peer].ring_bytes)

    def send(
        self, to: int, kind: int, tag: int, deadline: Deadline, *parts: bytes | memoryview
    ) -> None:
        self.check_open()
        if to == self._rank:
            self._deliver((kind, tag), Letter(to, memoryview(b"".join(parts))))
            return
        message = (_ENVELOPE.pack(kind, tag), *parts)
        try:
            with self._sending[to]:
                self._pipes[to]._send_parts(message, deadline.left())
        except (_errors.PeerClosedError, _errors.PeerDiedError) as error:
            # Its last words may say that it only gave up because of another.
            with contextlib.suppress(TimeoutError):
                self.claim(to, _NOTICE, 0).result(1)
            raise error from None

    def claim(self, source: int | None, kind: int, tag: int) -> Future[Letter]:
        """The next such letter. Cancel the future to leave it for a later claim."""
        self.check_open()
        slot, claim = (kind, tag), Future[Letter]()
        with self._lock:
            if letter := self._letters.take(slot, None if source is None else [source]):
                self._unclaimed[letter.source] -= len(letter.content) + _LETTER_BYTES
                claim.set_result(letter)
            elif error := self._why_never(source):
                claim.set_exception(error)
            else:
                number = self._claims.put(slot, source, claim)
                claim.add_done_callback(functools.partial(self._withdraw, slot, source, number))
            if self._paused:
                self._board.wake()
        return claim

    def _withdraw(self, slot: Slot, source: int | None, number: int, claim: Future[Letter]) -> None:
        if claim.cancelled():
            with self._lock:
                self._claims.discard(slot, source, number)

    def _why_never(self, source: int | None) -> Exception | None:
        if self._closed:
            return _errors.ClosedError("the group is closed")
        if source is not None:
            return copy.copy(self.endings.get(source))
        all_ended = self._pipes and len(self.endings) == len(self._pipes)
        return self.first_death() or (
            copy.copy(self.endings[min(self.endings)]) if all_ended else None
        )

    def first_death(self, among: list[int] | None = None) -> Exception | None:
        """Why one of those ranks has gone, unless it closed in good order."""
        for peer, error in list(self.endings.items()):
            if (among is None or peer in among) and not isinstance(error, _errors.PeerClosedError):
                return copy.copy(error)
        return None

    def give_up(self, cause: BaseException) -> None:
        """End the group, and tell the others why, so that they do not blame the wrong rank."""
        kind = next((n for n, each in enumerate(_CAUSES) if isinstance(cause, each)), None)
        text = str(cause) if kind is not None else f"{self.names[self._rank]} gave up: {cause!r}"
        self._failure = (_errors.ClosedError if kind is None else _CAUSES[kind])(text)
        message = (_ENVELOPE.pack(_NOTICE, kind or 0), text.encode(errors="replace"))
        for pipe in self._pipes.values():
            with contextlib.suppress(_errors.TransportError, TimeoutError):
                pipe._send_parts(message, _NOTICE_SECONDS)

    def _run(self) -> None:
        ranks = {pipe: peer for peer, pipe in self._pipes.items()}
        while not self._closed:
            for pipe in self._board.wait(None):
                try:
                    if pipe.poll(0):
                        self._take(ranks[pipe], pipe.recv(0))
                except (_errors.TransportError, MemoryError) as error:
                    self._end(ranks[pipe], error)
            with self._lock:
                for peer in [peer for peer in self._paused if not self._has_enough_of(peer)]:
                    self._paused.remove(peer)
                    self._board.watch(self._pipes[peer], True, False)

    def _has_enough_of(self, peer: int) -> bool:
        return self._unclaimed[peer] > MOST_UNCLAIMED_BYTES and not any(
            source in (None, peer) for _, source in self._claims.sources()
        )

    def _take(self, peer: int, message: bytes) -> None:
        if len(message) < _ENVELOPE.size:
            raise _errors.ProtocolError(f"{self.names[peer]} sent a message with no envelope")
        kind, tag = _ENVELOPE.unpack_from(message)
        content = memoryview(message)[_ENVELOPE.size :]
        if kind == _NOTICE:
            self._end(peer, _CAUSES[tag % len(_CAUSES)](str(content, errors="replace")))
            return
        self._deliver((kind, tag), Letter(peer, content))
        with self._lock:
            if self._has_enough_of(peer):
                self._board.forget(self._pipes[peer])
                self._paused.add(peer)

    def _deliver(self, slot: Slot, letter: Letter) -> None:
        with self._lock:
            while claim := self._claims.take(slot, (None, letter.source)):
                if claim.set_running_or_notify_cancel():
                    break
            else:
                self._letters.put(slot, letter.source, letter)
                self._unclaimed[letter.source] += len(letter.content) + _LETTER_BYTES
                return
        claim.set_result(letter)

    def _end(self, peer: int, error: Exception) -> None:
        self._board.forget(self._pipes[peer])
        self.endings[peer] = copy.copy(error)
        self._fail_claims()

    def _fail_claims(self) -> None:
        failed = []
        with self._lock:
            for slot, source in list(self._claims.sources()):
                if error := self._why_never(source):
                    while claim := self._claims.take(slot, [source]):
                        failed.append((claim, copy.copy(error)))
        for claim, error in failed:
            if claim.set_running_or_notify_cancel():
                claim.set_exception(error)

    def close(self, deadline: Deadline, *, goodbye: bool) -> None:
        if not self.is_open:
            return
        self._closed = True
        self._board.wake()
        if self._thread:
            self._thread.join()
        self._fail_claims()
        if not goodbye:
            deadline = Deadline(HASTY_CLOSE_SECONDS)
        with contextlib.ExitStack() as each:
            for pipe in self._pipes.values():
                each.callback(_hang_up, pipe, deadline, goodbye=goodbye)
            each.callback(self._close_board)

    def _close_board(self) -> None:
        self._letters.clear()
        self._board.close()


def _hang_up(pipe: Pipe, deadline: Deadline, *, goodbye: bool) -> None:
    with contextlib.suppress(_errors.TransportError):  # a death that mattered has been raised
        (pipe.close if goodbye else pipe._leave)(deadline.left())
