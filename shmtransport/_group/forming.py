"""From a store to a group: who is where, who shares memory with whom, and a pipe for each pair."""

import contextlib
import dataclasses
import os
import secrets
from dataclasses import dataclass
from queue import Empty
from typing import Any, NamedTuple

from shmtransport import _cgroup, _interfaces, _segments
from shmtransport._errors import MismatchError, ProtocolError
from shmtransport._group import meeting, workspace
from shmtransport._group.noticeboard import Noticeboard
from shmtransport._group.workspace import Workspace
from shmtransport._handshake import VERSIONS
from shmtransport._native import Mapping
from shmtransport._options import Deadline, Options
from shmtransport._pipe import Pipe
from shmtransport._reception import Reception
from shmtransport._server_socket import ServerSocket

_MESH_BYTES = 1 << 20  # of rings, for each rank and direction
_RING_BYTES_RANGE = (4 << 10, 256 << 10)


class Card(NamedTuple):
    """What a rank says of itself. Later releases may only add fields."""

    versions: list[int]
    size: int
    name: str
    kernel: str
    network: int
    shm_device: int | None
    cpus: list[int]
    key: str
    beacon: str


class Berth(NamedTuple):
    """Whose workspace a rank is in, and the story of it."""

    leader: int
    transport: str
    reason: str


@dataclass
class Formed:
    cards: list[Card]
    berths: list[Berth]
    pipes: dict[int, Pipe]
    workspace: Workspace | None


def form(
    store: Any, name: str, rank: int, size: int, options: Options, timeout: float | None
) -> Formed:
    deadline = Deadline(timeout)
    board = Noticeboard(store, name, rank, deadline)
    with board.attending(), contextlib.ExitStack() as unless_formed:
        cards = _exchange_cards(board, rank, size)
        me, names = cards[rank], [card.name for card in cards]
        neighbours = [peer for peer, card in enumerate(cards) if card.kernel == me.kernel]
        apart = [card for card in cards if (card.kernel, card.network) != (me.kernel, me.network)]
        ring_bytes = min(max(_MESH_BYTES // size, _RING_BYTES_RANGE[0]), _RING_BYTES_RANGE[1])
        options = dataclasses.replace(options, authkey=cards[0].key.encode(), ring_bytes=ring_bytes)

        plan = workspace.plan(len(neighbours))
        by_name = any(
            (each.kernel, each.shm_device) == (me.kernel, me.shm_device) for each in apart
        )
        doorman = meeting.Doorman(plan, options, names, by_name=by_name)
        address = _interfaces.routable_address() if apart else _interfaces.nearby_address()
        server = ServerSocket(address, open_to_all_users=True)
        unless_formed.callback(server.close)
        with contextlib.closing(Reception(server, doorman)):
            board.post(str(server.address))
            mapping, berth = _find_berth(board, rank, neighbours, options, deadline)
            if mapping:
                unless_formed.callback(mapping.close)
            board.post(berth)
            berths = [Berth(*board.read("berth", peer)) for peer in range(size)]

            pipes = _pair_up(board, rank, names, doorman, options, deadline, unless_formed)
            island = [peer for peer in neighbours if berths[peer].leader == berth.leader]
            shared = None
            if len(island) > 1 and (mapping := mapping or doorman.mapping):
                members = [(_side(neighbours, berth.leader, peer), names[peer]) for peer in island]
                rivals = sum(bool(set(cards[peer].cpus) & set(me.cpus)) for peer in neighbours)
                cpus = _cgroup.usable_cpus()
                shared = Workspace(mapping, members, timeout, cpus / rivals, cpus >= len(me.cpus))
        unless_formed.pop_all()
    return Formed(cards, berths, pipes, shared)


def _exchange_cards(board: Noticeboard, rank: int, size: int) -> list[Card]:
    name = f"rank {rank} (pid {os.getpid()} on {os.uname().nodename!r})"
    device = os.stat(_segments.SHM_FOLDER).st_dev if os.path.isdir(_segments.SHM_FOLDER) else None
    cpus, key = sorted(os.sched_getaffinity(0)), secrets.token_hex(32)
    here = _interfaces.place()
    board.post(Card(VERSIONS, size, name, *here, device, cpus, key, board.beacon))
    cards = []
    for peer in range(size):
        fields = board.read("card", peer)
        if not set(fields[0]) & set(VERSIONS):
            raise ProtocolError(
                f"rank {peer} speaks protocol versions {fields[0]} and rank {rank} {VERSIONS}; "
                "install the same release of shmtransport on all"
            )
        cards.append(card := Card(*fields[: len(Card._fields)]))
        if card.size != size:
            raise MismatchError(f"rank {peer} has size {card.size}, and rank {rank} {size}")
        if (card.kernel, card.network) == here:
            board.watch(peer, card.name, card.beacon)
    return cards


def _side(neighbours: list[int], leader: int, rank: int) -> int:
    return neighbours.index(rank) - neighbours.index(leader)


def _find_berth(
    board: Noticeboard, rank: int, neighbours: list[int], options: Options, deadline: Deadline
) -> tuple[Mapping | None, Berth]:
    """Join the first lower rank whose memory can really be shared, or else lead.

    The ranks of a host take turns, so that the same ranks always fall into the same islands.
    """
    lower = {peer: Berth(*board.read("berth", peer)) for peer in neighbours if peer < rank}
    plan, refusals = workspace.plan(len(neighbours)), []
    for leader in (peer for peer, berth in lower.items() if berth.leader == peer):
        address, side = board.read("address", leader), _side(neighbours, leader, rank)
        with board.visiting(leader):
            mapping, attempts = meeting.join_workspace(address, plan, side, options, deadline)
        if mapping:
            return mapping, Berth(leader, attempts[-1].transport, attempts[-1].reason)
        reasons = ". ".join(f"{each.transport}: {each.reason}" for each in attempts)
        refusals.append(f"rank {rank} cannot share memory with rank {leader}. {reasons}")
    return None, Berth(rank, "", next(iter(refusals), ""))


def _pair_up(
    board: Noticeboard,
    rank: int,
    names: list[str],
    doorman: meeting.Doorman,
    options: Options,
    deadline: Deadline,
    unless_formed: contextlib.ExitStack,
) -> dict[int, Pipe]:
    pipes = {}
    for peer in range(rank):
        address = board.read("address", peer)
        with board.visiting(peer):
            pipes[peer] = meeting.pair_with(address, names[peer], rank, options, deadline)
        unless_formed.callback(pipes[peer]._abort)
    board.post(None)
    for peer in range(len(names)):
        board.read("paired", peer)
    while len(pipes) < len(names) - 1:
        try:
            peer, pipe = doorman.pipes.get(timeout=deadline.left())
        except Empty:
            missing = (name for peer, name in enumerate(names) if peer not in {rank, *pipes})
            raise TimeoutError(f"timed out: {' and '.join(missing)} did not connect") from None
        unless_formed.callback(pipe._abort)
        pipes[peer] = pipe
    return pipes
