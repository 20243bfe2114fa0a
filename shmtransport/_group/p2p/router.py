"""Tagged messages between any two ranks, over a pipe for each pair.

One thread receives from every pipe, so a send does not wait for its receive, and two ranks that
send to each other cannot deadlock. That thread gives each message to the oldest posted receive that
matches it, or else keeps it as an unexpected message. A blocking receive is never posted. It only
looks among the unexpected messages, so it has nothing to undo after Ctrl-C, unless a large message
was read straight into its buffer (`in_place`).

For flow control, the thread stops reading from a rank whose unexpected messages take too much
memory. It resumes when they shrink, or when a receive is waiting for that rank. Near a memory
limit, it also reads large messages one at a time, and keeps at most one that nobody has asked for.
"""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from shmtransport import _errors, _native
from shmtransport._group.p2p import frames
from shmtransport._group.p2p.frames import ENVELOPE, USER, ReceivedMessage
from shmtransport._group.p2p.in_place import Announcement, Destination
from shmtransport._group.p2p.matching import Entry, Key, MatchQueue
from shmtransport._options import Deadline
from shmtransport._os import cgroup
from shmtransport._os.locks import RLock
from shmtransport._os.tasks import Task
from shmtransport._os.threads import Thread
from shmtransport._os.unwinding import Ending
from shmtransport._os.waiting import Notifier
from shmtransport._pipe.pipe import Pipe

T = TypeVar("T")

MAX_UNEXPECTED_BYTES = 256 << 20  # from one rank; beyond that, its sends wait
_CHECK_EVERY_BYTES = 1 << 20  # how often the cgroup's free memory is checked
_ABORT_SECONDS = 0.02
_PAUSED_SECONDS = 0.01
# An ABORT frame's tag is an index in this.
_CAUSES = (_errors.PeerDiedError, _errors.PeerClosedError, TimeoutError, _errors.ProtocolError)


class PostedReceive(NamedTuple):
    """A non-blocking receive. Its task finishes with the result of `unpack(message)`."""

    task: Task[Any]
    unpack: Callable[[ReceivedMessage], object]
    destination: Destination | None = None


class _BlockingReceive(NamedTuple):
    key: Key
    destination: Destination | None


class Router:
    """One rank's pipes to all the others, and the thread that receives from them.

    `names` describes each rank for error messages. `changed` is notified whenever a message arrives
    or a rank disconnects.
    """

    def __init__(self, rank: int, pipes: Mapping[int, Pipe], names: list[str]) -> None:
        self.names = names
        self.changed = Notifier()
        self.is_closed = False
        self._rank = rank
        self._pipes = pipes
        self._senders = {peer: frames.Sender(pipe) for peer, pipe in pipes.items()}
        self._lock = RLock()
        self._unexpected = MatchQueue[ReceivedMessage]()
        self._posted = MatchQueue[PostedReceive]()
        self._awaited: dict[int, _BlockingReceive] = {}
        self._announced_by: dict[int, Announcement] = {}
        self._filling = RLock()  # held while a destination is written; taken after `_lock`
        self._unexpected_bytes = [0] * len(names)
        self._unchecked_bytes, self._is_short_of_memory = 0, False
        self._paused: set[int] = set()
        self._disconnects: dict[int, Exception] = {}
        self._not_failed: set[int] = set()  # ranks that closed, or ended with the group open
        self._owner = os.getpid()
        self._closing = False
        self._failure: Exception | None = None
        self._poller = _native.Poller()
        for pipe in pipes.values():
            self._poller.watch(pipe, True, False)
        self._thread = Thread(self._run) if pipes else None

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that formed the group."""
        return os.getpid() != self._owner

    def check_open(self) -> None:
        """Raise if the group is inherited or closing, or if this rank has aborted it."""
        if self.is_inherited:
            raise _errors.ClosedError("the group belongs to the process that forked this one")
        if self._closing:
            raise _errors.ClosedError("the group is closed")
        if self._failure:
            raise copy.copy(self._failure)

    def is_shared(self, peer: int) -> bool:
        """Return whether messages reach that rank through memory, and not through a socket."""
        return peer == self._rank or bool(self._pipes[peer].ring_bytes)

    def send(
        self, to: int, kind: int, tag: int, deadline: Deadline, *parts: bytes | memoryview
    ) -> None:
        """Send the parts as one message. `kind` keeps collectives apart from the user's tags."""
        self.check_open()
        if to == self._rank:
            self._deliver(kind, tag, ReceivedMessage(to, memoryview(b"".join(parts))))
            return
        try:
            self._senders[to].send(kind, tag, deadline, parts)
        except (_errors.PeerClosedError, _errors.PeerDiedError) as error:
            # Wait for its last message, which may say that it aborted because of another rank.
            self.changed.wait_for(lambda: to in self._disconnects, Deadline(1))
            raise copy.copy(self._disconnects.get(to, error)) from None

    def receive(
        self,
        key: Key,
        unpack: Callable[[ReceivedMessage], T],
        deadline: Deadline,
        destination: Destination | None = None,
    ) -> T | None:
        """Wait for a matching message, and return `unpack(message)`, or None after the deadline.

        The message is removed only once `unpack` has returned or has raised MismatchError, so
        Ctrl-C loses nothing.
        """
        self.check_open()
        give_back = functools.partial(self._give_back, key, destination)
        try:
            while True:
                entry = self._await_message(key, deadline, destination)
                if destination and destination.is_filled:
                    return unpack(_message_in(destination, key))
                if not isinstance(entry, Entry):
                    return None
                try:
                    result = unpack(entry.item)
                except _errors.MismatchError:
                    if self._consume(entry):
                        raise
                else:
                    if self._consume(entry):
                        return result
        except BaseException:
            _native.complete(give_back)
            raise

    def _await_message(
        self, key: Key, deadline: Deadline, destination: Destination | None
    ) -> Entry[ReceivedMessage] | bool | None:
        def poll() -> Entry[ReceivedMessage] | bool | None:
            with self._lock:
                if destination and destination.is_filled:
                    return True
                if not (entry := self._oldest_message(key)) and (error := self._error_for(key[2])):
                    raise error
                return entry

        number = id(poll)
        try:
            self._awaited[number] = _BlockingReceive(key, destination)
            self._offer(destination)
            return self.changed.wait_for(poll, deadline)
        finally:
            self._awaited.pop(number, None)
            if destination:
                with self._filling:  # the thread may have begun to write
                    pass

    def _offer(self, destination: Destination | None) -> None:
        if destination and self._announced_by:
            self.changed.notify()

    def _give_back(self, key: Key, destination: Destination | None) -> None:
        """Keep the message that an interrupted receive was given, for the next receive."""
        if not destination:
            return
        with self._lock, self._filling:  # it may go to a posted receive, which must be idle
            if destination.is_filled:
                data = memoryview(bytes(destination.buffer))
                message = _message_in(destination, key)._replace(data=data)
                self._deliver(key[0], key[1], message, taken_from=destination)

    def post(self, key: Key, posted: PostedReceive) -> Entry[PostedReceive] | None:
        """Post a receive. If it has to wait, return its entry, for `cancel`."""
        self.check_open()
        with self._lock:
            while (entry := self._oldest_message(key)) and not self._consume(entry):
                pass
            if not entry:
                if not (error := self._error_for(key[2])):
                    self._offer(posted.destination)
                    return self._posted.put(key, posted)
                posted.task.fail(error)
                return None
        posted.task.run(lambda: posted.unpack(entry.item))
        return None

    def cancel(self, entry: Entry[PostedReceive]) -> bool:
        """Withdraw a posted receive, and return False if it has its message already."""
        with self._filling:
            return entry.take()

    def _oldest_message(self, key: Key) -> Entry[ReceivedMessage] | None:
        kind, tag, source = key
        sources = range(len(self.names)) if source is None else [source]
        return self._unexpected.oldest((kind, tag, each) for each in sources)

    def _consume(self, entry: Entry[ReceivedMessage]) -> bool:
        cost = entry.item.cost  # nothing may be called after `take`
        if not entry.take():
            return False
        self._unexpected_bytes[entry.item.source] -= cost
        return True

    def _error_for(self, source: int | None) -> Exception | None:
        """Return the reason why no more messages can come from `source`, or None if some may."""
        if self._closing:
            return _errors.ClosedError("the group is closed")
        if source is not None:
            return copy.copy(self._disconnects.get(source))
        if (failure := self.first_failure()) or len(self._disconnects) < max(len(self._pipes), 1):
            return failure
        # Every rank has gone. Report a close only if all closed, as it implies that all finished.
        errors = self._disconnects.values()
        return copy.copy(min(errors, key=lambda error: isinstance(error, _errors.PeerClosedError)))

    def first_failure(self, among: list[int] | None = None) -> Exception | None:
        """Return the error of the first rank that failed, among those given or among all.

        A rank that closed the group, or exited with it open, may have done its part, and so does
        not count.
        """
        for peer, error in list(self._disconnects.items()):
            if (among is None or peer in among) and peer not in self._not_failed:
                return copy.copy(error)
        return None

    def abort(self, cause: BaseException) -> None:
        """End the group, and tell the others why, so that they do not blame the wrong rank."""
        kind = next((n for n, each in enumerate(_CAUSES) if isinstance(cause, each)), None)
        text = str(cause) if kind is not None else f"{self.names[self._rank]} gave up: {cause!r}"
        self._failure = (_errors.ClosedError if kind is None else _CAUSES[kind])(text)
        frame = (ENVELOPE.pack(frames.ABORT, kind or 0), text.encode(errors="replace"))
        for pipe in self._pipes.values():
            try:
                pipe._send_parts(frame, _ABORT_SECONDS)
            except (_errors.BusyError, TimeoutError):
                pipe._abort()  # otherwise that rank would wait for this one until its timeout
            except _errors.TransportError:
                pass

    def _run(self) -> None:
        ranks = {pipe: peer for peer, pipe in self._pipes.items()}
        while not self._closing:
            ready = self._poller.wait(_PAUSED_SECONDS if self._paused else None)
            for peer in [*map(ranks.__getitem__, ready), *self._paused]:
                try:
                    self._read_from(peer)
                except (_errors.TransportError, MemoryError) as error:
                    self._on_disconnect(peer, error)

    def _read_from(self, peer: int) -> None:
        pipe = self._pipes[peer]
        size, announced = pipe._peek(), self._announced_by.get(peer)
        if announced and size == announced.size and self._read_in_place(peer, announced):
            size = None
        if size is not None and self._should_pause(peer, size):
            self._poller.forget(pipe)
            self._paused.add(peer)
            return
        if peer in self._paused:
            self._paused.remove(peer)
            self._poller.watch(pipe, True, False)
        if size is not None and pipe.poll(0):
            self._handle_frame(peer, pipe.recv(0))

    def _read_in_place(self, peer: int, announced: Announcement) -> bool:
        """Read the data into its receive's buffer. Return False if it has to go to the heap."""
        key = USER, announced.tag, peer
        grace = Deadline(0 if peer in self._paused else announced.grace_seconds)
        receive = self.changed.wait_for(lambda: self._next_receive(key), grace)
        destination = receive and receive.item.destination
        if not (receive and destination and destination.fits(announced)):
            return False
        with self._filling:
            # It may have ended just now, and the next blocking receive may have the same number.
            if receive.items.get(receive.number) is not receive.item:
                return False
            other_frame = destination.fill(self._pipes[peer])
            if destination.is_filled:
                receive.take()
        if other_frame is not None:
            self._handle_frame(peer, other_frame)
        elif destination.is_filled:
            del self._announced_by[peer]
            if isinstance(posted := receive.item, PostedReceive):
                posted.task.run(lambda: posted.unpack(_message_in(destination, key)))
            self.changed.notify()
        return True

    def _next_receive(self, key: Key) -> Entry[PostedReceive] | Entry[_BlockingReceive] | None:
        keys = key, (key[0], key[1], None)
        with self._lock:
            if (posted := self._posted.oldest(keys)) or self._oldest_message(key):
                return posted
        blocking = (Entry(*each, self._awaited) for each in self._awaited.copy().items())
        return next((each for each in blocking if each.item.key in keys), None)

    def _should_pause(self, peer: int, size: int) -> bool:
        """Return whether to leave that rank's next message, of `size` bytes, in its pipe."""
        if self._pipes[peer]._pending_bytes():  # it has its memory already
            return False
        held = sum(self._unexpected_bytes)
        if size > _CHECK_EVERY_BYTES:
            arriving = sum(
                pipe._pending_bytes()
                for other, pipe in self._pipes.items()
                if other not in self._disconnects
            )
            # The first is always read, so that ranks which send before they receive can go on.
            if held + arriving > _CHECK_EVERY_BYTES and not _may_buffer(held, arriving + size):
                return arriving > _CHECK_EVERY_BYTES or not self._is_awaited(peer)
        if held <= _CHECK_EVERY_BYTES:
            self._is_short_of_memory = False
        elif self._unchecked_bytes > _CHECK_EVERY_BYTES or self._is_short_of_memory:
            self._unchecked_bytes, self._is_short_of_memory = 0, not _may_buffer(held)
        limit = 0 if self._is_short_of_memory else MAX_UNEXPECTED_BYTES
        return self._unexpected_bytes[peer] > limit and not self._is_awaited(peer)

    def _is_awaited(self, peer: int) -> bool:
        with self._lock:
            wanted = {source for *_, source in self._posted.keys_in_use()}
        wanted.update(each.key[2] for each in self._awaited.copy().values())
        return bool({None, peer} & wanted)

    def _handle_frame(self, peer: int, frame: bytes) -> None:
        announced = self._announced_by.pop(peer, None)
        self._unchecked_bytes += len(frame) + frames.MESSAGE_OVERHEAD_BYTES
        if announced and len(frame) == announced.size:
            message = ReceivedMessage(peer, announced.header, memoryview(frame))
            self._deliver(USER, announced.tag, message)
        elif frame:
            self._open_envelope(peer, frame)

    def _open_envelope(self, peer: int, frame: bytes) -> None:
        if len(frame) < ENVELOPE.size:
            raise _errors.ProtocolError(f"{self.names[peer]} sent a message with no envelope")
        kind, tag = ENVELOPE.unpack_from(frame)
        content = memoryview(frame)[ENVELOPE.size :]
        if kind == frames.ABORT:
            self._on_disconnect(peer, _CAUSES[tag % len(_CAUSES)](str(content, errors="replace")))
        elif kind == frames.LEFT_OPEN:
            self._not_failed.add(peer)
            words = f"{self.names[peer]} died, or ended without closing the group"
            self._on_disconnect(peer, _errors.PeerDiedError(words))
        elif kind == frames.ANNOUNCEMENT:
            size = int.from_bytes(content[-frames.LENGTH_BYTES :], "little")
            self._announced_by[peer] = Announcement(tag, content[: -frames.LENGTH_BYTES], size)
        else:
            self._deliver(kind, tag, ReceivedMessage(peer, content))

    def _deliver(
        self, kind: int, tag: int, message: ReceivedMessage, taken_from: Destination | None = None
    ) -> None:
        source, cost = message.source, message.cost
        with self._lock:
            keys = [(kind, tag, source), (kind, tag, None)]
            while (entry := self._posted.oldest(keys)) and not entry.take():
                pass
            if not entry:
                self._unexpected.put(keys[0], message, is_oldest=taken_from is not None)
                self._unexpected_bytes[source] += cost
            if taken_from:  # with no call since the hand-over, so Ctrl-C cannot come between
                taken_from.is_filled = False
        if entry:
            entry.item.task.run(lambda: entry.item.unpack(message))
        self.changed.notify()

    def _on_disconnect(self, peer: int, error: Exception) -> None:
        self._poller.forget(self._pipes[peer])
        self._paused.discard(peer)
        if isinstance(error, _errors.PeerClosedError):
            self._not_failed.add(peer)
        with self._lock:
            self._disconnects[peer] = copy.copy(error)
        self._fail_posted()

    def _fail_posted(self) -> None:
        """Fail the posted receives that no message can match any more."""
        with self._lock:
            for key in self._posted.keys_in_use():
                while (error := self._error_for(key[2])) and (entry := self._posted.oldest([key])):
                    if entry.take():
                        entry.item.task.fail(error)
        self.changed.notify()

    def close(self, ending: Ending, deadline: Deadline) -> None:
        """Deliver what was sent, and close every pipe. After Ctrl-C, it may be called again."""
        self._closing = True
        self._poller.wake()
        if self._thread:
            self._thread.join()
        self._poller.close()
        self._unexpected.clear()
        _native.complete(self._fail_posted)
        errors = []
        for pipe in self._pipes.values():
            # Ignore dead ranks here: any call that needed one has already raised.
            with contextlib.suppress(_errors.TransportError):
                if ending is Ending.UNKNOWN:
                    with contextlib.suppress(_errors.TransportError, TimeoutError):
                        pipe.send(ENVELOPE.pack(frames.LEFT_OPEN, 0), deadline.left(at_most=1))
                try:
                    pipe._close(deadline.left(), ending is Ending.FINISHED)
                except TimeoutError as error:
                    errors.append(copy.copy(error))
        self.is_closed = True
        if errors:
            raise errors.pop()


def _message_in(destination: Destination, key: Key) -> ReceivedMessage:
    return ReceivedMessage(key[2] or 0, memoryview(destination.header), destination.buffer)


def _may_buffer(held: int, more: int = 0) -> bool:
    try:
        return cgroup.may_buffer(held, more)
    except OSError:  # no descriptor is free to read the cgroup, and pausing could stall the group
        return True
