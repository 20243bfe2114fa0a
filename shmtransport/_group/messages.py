"""A group's `send` and `recv`: buffers as letters, each headed by its dtype."""

import contextlib
import struct
from collections.abc import Callable
from concurrent.futures import Future

from typing_extensions import Buffer

from shmtransport._errors import MismatchError
from shmtransport._group.mail import USER, Letter
from shmtransport._group.medium import DTYPE_BYTES, as_bytes, dtype_of
from shmtransport._group.postal import Routes
from shmtransport._options import Deadline, whole_number

_SMALL_BYTES = 64 << 10
_DTYPE = struct.Struct(f"{DTYPE_BYTES}s")


class Messages:
    def __init__(self, routes: Routes) -> None:
        self._routes = routes

    def send(self, buffer: Buffer, to: int, tag: int, dtype: str | None) -> None:
        send = self._sender(buffer, to, tag, dtype)
        if outbox := self._routes.outboxes[to]:
            outbox.add(lambda: send(self._routes.timeout)).result()
        else:
            send(self._routes.timeout)

    def post_send(self, buffer: Buffer, to: int, tag: int, dtype: str | None) -> Future[None]:
        """`send` without any wait for room. The buffer is in use until the future is done."""
        send, outbox = self._sender(buffer, to, tag, dtype), self._routes.outboxes[to]
        if not outbox and memoryview(buffer).nbytes <= _SMALL_BYTES:
            with contextlib.suppress(TimeoutError):
                send(0)
                done = Future[None]()
                done.set_result(None)
                return done
        self._routes.mail.check_open()
        return outbox.add(lambda: send(self._routes.timeout))

    def _sender(
        self, buffer: Buffer, to: int, tag: int, dtype: str | None
    ) -> Callable[[float | None], None]:
        routes, data, to, tag = self._routes, as_bytes(buffer), self._peer("to", to), _tag(tag)
        header = _DTYPE.pack(dtype_of(dtype, buffer).encode())

        def send(timeout: float | None) -> None:
            routes.mail.send(to, USER, tag, Deadline(timeout), header, data)
            routes.count(to, len(data))

        return send

    def receive(self, buffer: Buffer, source: int | None, tag: int, dtype: str | None) -> int:
        claim = self._claim(buffer, source, tag)
        with contextlib.ExitStack() as unless_taken:
            unless_taken.callback(claim.cancel)
            with contextlib.suppress(TimeoutError):
                claim.exception(self._routes.timeout)
        if claim.cancelled():
            sender = "any rank" if source is None else self._routes.mail.names[source]
            raise TimeoutError(f"timed out: no message with tag {tag} came from {sender}")
        return self._unpack(claim.result(), buffer, dtype)

    def post_receive(
        self, buffer: Buffer, source: int | None, tag: int, dtype: str | None
    ) -> Future[int]:
        """`receive` without the wait. Cancelling it leaves the message for a later one."""
        claim, received = self._claim(buffer, source, tag), _Receipt()

        def finish(_: object) -> None:
            if not claim.cancelled():
                try:
                    received.set_result(self._unpack(claim.result(), buffer, dtype))
                except Exception as error:
                    received.set_exception(error)

        received.claim = claim
        claim.add_done_callback(finish)
        return received

    def _claim(self, buffer: Buffer, source: int | None, tag: int) -> Future[Letter]:
        as_bytes(buffer, writable=True)
        source = None if source is None else self._peer("source", source)
        return self._routes.mail.claim(source, USER, _tag(tag))

    def _unpack(self, letter: Letter, buffer: Buffer, dtype: str | None) -> int:
        target, data = as_bytes(buffer), letter.content[_DTYPE.size :]
        sent = len(data), _DTYPE.unpack_from(letter.content)[0].rstrip(b"\0").decode()
        if sent != (wanted := (len(target), dtype_of(dtype, buffer))):
            names = self._routes.mail.names
            raise MismatchError(
                f"the ranks disagree: {names[letter.source]} sent {sent[0]} bytes of {sent[1]}, "
                f"and {names[self._routes.rank]} takes {wanted[0]} bytes of {wanted[1]}"
            )
        target[:] = data
        return letter.source

    def _peer(self, name: str, rank: int) -> int:
        return whole_number(name, rank, 0, len(self._routes.mail.names) - 1)


class _Receipt(Future[int]):
    claim: Future[Letter]

    def cancel(self) -> bool:
        return self.claim.cancel() and super().cancel()


def _tag(tag: int) -> int:
    return whole_number("tag", tag, -(1 << 63), (1 << 63) - 1)
