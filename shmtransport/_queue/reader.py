"""A reader's end of a queue."""

import contextlib
import dataclasses
import functools
import os
import socket
from collections.abc import Iterable

from typing_extensions import Buffer

from shmtransport import _cgroup, _segments
from shmtransport._connect import reach_running
from shmtransport._errors import PeerDiedError, TransportError
from shmtransport._handshake import Role
from shmtransport._negotiation import admitted, choose
from shmtransport._options import Deadline, Options, make_options
from shmtransport._queue.failures import QueuePipe
from shmtransport._queue.handle import Handle, Reader, plan_of, side_of
from shmtransport._queue.outlets import NUMBER_BYTES
from shmtransport._queue.seating import candidates_for, detour_on
from shmtransport._sockets import adopt, no_fork

_JOIN_SECONDS = 60.0
_VIGIL_SECONDS = 0.01


class Inlet:
    """The first empty message says that all have joined, and any other that this one's content
    comes by the detour. While `is_direct`, neither is being waited for."""

    def __init__(self, rank: int, pipe: QueuePipe, detour: QueuePipe | None) -> None:
        self.pipe = pipe
        self.reader = Reader(rank, pipe.transport, pipe.selection)
        self.is_direct = False
        self._detour = detour or pipe
        self._is_detoured = False

    def wait_until_ready(self, timeout: float | None) -> None:
        try:
            if not self.pipe.stats.messages_received:
                self.pipe.recv(timeout)
        except TimeoutError:
            raise TimeoutError(
                f"timed out: {self.pipe.peer} still waits for other readers to join"
            ) from None
        self.is_direct = not self._is_detoured

    def take_detour(self) -> None:
        self._is_detoured, self.is_direct = True, False

    def receive(self, deadline: Deadline) -> Buffer:
        self.wait_until_ready(deadline.left())
        if not self._is_detoured:
            if message := self.pipe._recv_block(deadline.left()):
                return message
            self.take_detour()
        number = self.pipe.stats.messages_received - 1
        while True:  # Ctrl-C may have dropped the mark of an earlier one
            message = self._detour._recv_block(deadline.left())
            if int.from_bytes(memoryview(message)[-NUMBER_BYTES:], "little") == number:
                self._is_detoured, self.is_direct = False, True
                return message

    def poll(self, seconds: float) -> bool:
        if not self.pipe.stats.messages_received:
            if not self.pipe.poll(seconds):
                return False
            self.wait_until_ready(0)
        return self._is_detoured or self.pipe.poll(seconds)

    def close(self, *, goodbye: bool) -> None:
        for pipe in (self.pipe, self._detour):
            with contextlib.suppress(TransportError, TimeoutError):  # a reader has nothing to lose
                pipe.close(0) if goodbye else pipe._abort()
        if self.pipe.transport == "shm-posix":  # its name outlives a writer killed in set-up
            _segments.reclaim_orphans()


def join(handle: Handle, rank: int, transports: Iterable[str] | None) -> Inlet:
    options = make_options(transports, handle._authkey)
    set_up = functools.partial(_set_up, handle, rank, options)
    try:
        return reach_running(handle._address, set_up, Deadline(_JOIN_SECONDS))
    except (ConnectionRefusedError, FileNotFoundError) as error:
        raise PeerDiedError(
            f"{_writer(handle)} is not at {handle._address}: it has died or shut down, or all its "
            "readers have joined. If it is in another container or host, give it connect_ip="
        ) from error


def _writer(handle: Handle) -> str:
    rank = handle._writer_rank
    return "the writer" if rank is None else f"the writer, rank {rank}"


async def _set_up(handle: Handle, rank: int, options: Options, sock: socket.socket) -> Inlet:
    side = side_of(handle, rank)
    attach = functools.partial(plan_of(handle).attach, side) if side else None
    # Under a quota, staying awake would use up the time that the program needs.
    has_quota = _cgroup.usable_cpus() < len(os.sched_getaffinity(0))
    with contextlib.ExitStack() as cleanup:
        exchange = await admitted(sock, Role.CONNECTOR, options, cleanup)
        await exchange.send("join", rank=rank)
        link, selection, agreement = await choose(
            exchange, Role.CONNECTOR, options, cleanup, candidates_for(attach)
        )
        agreement = dataclasses.replace(agreement, peer=f"{_writer(handle)} ({agreement.peer})")
        detour = None
        if link.mapping:
            with no_fork:
                twin = cleanup.enter_context(adopt(link.exchange.sock.dup()))
            detour = detour_on(twin, agreement)
        link = dataclasses.replace(link, vigil_seconds=0.0 if has_quota else _VIGIL_SECONDS)
        return Inlet(rank, QueuePipe(link, selection, agreement), detour)
