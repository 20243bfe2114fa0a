"""A reader's end of a queue."""

import contextlib
import dataclasses
import functools
import os
import socket
from collections.abc import Iterable

from shmtransport import _cgroup, _segments
from shmtransport._connect import reach_running
from shmtransport._errors import PeerDiedError, TransportError
from shmtransport._exchange import Exchange
from shmtransport._handshake import Role, admit
from shmtransport._negotiation import choose
from shmtransport._options import Deadline, Options, make_options
from shmtransport._queue.failures import QueuePipe
from shmtransport._queue.handle import Handle, plan_of, side_of
from shmtransport._queue.seating import candidates_for
from shmtransport._sockets import standing_of

_JOIN_SECONDS = 60.0
_VIGIL_SECONDS = 0.01


def join(handle: Handle, rank: int, transports: Iterable[str] | None) -> QueuePipe:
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


async def _set_up(handle: Handle, rank: int, options: Options, sock: socket.socket) -> QueuePipe:
    side = side_of(handle, rank)
    attach = functools.partial(plan_of(handle).attach, side) if side else None
    # Under a quota, staying awake would use up the time that the program needs.
    has_quota = _cgroup.usable_cpus() < len(os.sched_getaffinity(0))
    with contextlib.ExitStack() as cleanup:
        exchange = Exchange(cleanup.enter_context(sock))
        await admit(exchange, Role.CONNECTOR, options, standing_of(sock))
        await exchange.send("join", rank=rank)
        link, selection, agreement = await choose(
            exchange, Role.CONNECTOR, options, cleanup, candidates_for(attach)
        )
        return QueuePipe(
            dataclasses.replace(link, vigil_seconds=0.0 if has_quota else _VIGIL_SECONDS),
            selection,
            dataclasses.replace(agreement, peer=f"{_writer(handle)} ({agreement.peer})"),
        )


def leave(pipe: QueuePipe) -> None:
    with contextlib.suppress(TransportError, TimeoutError):  # a reader has nothing to lose
        pipe.close(0)
    if pipe.transport == "shm-posix":  # its name outlives a writer that was killed in set-up
        _segments.reclaim_orphans()
