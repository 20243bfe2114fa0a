"""The steps by which the ranks of a group find out who shares memory, and connect to each other.

Every rank takes the same steps. After each, it publishes a value on one topic in the store:

    step                                                      publishes
    1. Learn where every rank is.                             its RankInfo
    2. Listen. Join a leader's workspace, or become a leader. "placement"
    3. Connect a pipe to every lower rank.                    "paired"

Being on one host does not prove that two ranks can share memory, since they may be in different
containers. So step 2 tries it: a rank asks each lower leader on its host for the workspace, and
joins the first one that it can map. Four ranks in two isolated containers end up like this:

    container A              container B
    rank 0 (leader)          rank 2 (leader, after failing to join rank 0)
    rank 1 (joins rank 0)    rank 3 (fails to join rank 0, and joins rank 2)

A rank that fails publishes its error on all its remaining topics, so whichever topic the others
are waiting for, they raise that error too. `rendezvous` explains how keys from earlier attempts are
kept apart, and how a rank that is killed is noticed.
"""

import resource
import socket
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shmtransport._group.bootstrap.connections import (
    PeerHandler,
    RankPipe,
    connect_pair,
    join_workspace,
)
from shmtransport._group.bootstrap.rendezvous import RankInfo, Rendezvous, own_info
from shmtransport._group.collectives import shm
from shmtransport._group.collectives.shm import Workspace
from shmtransport._native import Mapping
from shmtransport._net import interfaces
from shmtransport._net.acceptor import Acceptor
from shmtransport._net.address import Address
from shmtransport._net.control import run_all
from shmtransport._net.server_socket import ServerSocket
from shmtransport._options import Deadline, Options
from shmtransport._os import cgroup, segments
from shmtransport._os.threads import refuse_green_threads

_MAX_DOMAIN_RANKS = 1024  # the core's SHMT_MAX_RANKS
_MESH_BYTES = 1 << 20  # the total size of one rank's rings in each direction
_RING_BYTES_RANGE = (4 << 10, 256 << 10)


class Placement(NamedTuple):
    """Which domain a rank is in, and where it listens for higher ranks.

    A rank that joined a leader gives the workspace's transport and its description. A leader gives
    no transport, and the reason why it could not join the first leader that it tried, if any.
    """

    leader: int
    transport: str
    reason: str
    addresses: list[str]


@dataclass
class Topology:
    """One rank's result of the bootstrap. `infos`, `placements` and `pipes` are indexed by rank."""

    infos: list[RankInfo]
    placements: list[Placement]
    domain: list[int]  # the ranks that have this rank's leader
    pipes: dict[int, RankPipe]
    workspace: Workspace | None
    prefix: str  # no other group uses keys in the store that start with this
    liveness_socket: socket.socket  # holds the claim on the rank until it is closed


def build_topology(
    store: Any, name: str, rank: int, size: int, options: Options, timeout: float | None
) -> Topology:
    """Take this rank through the bootstrap. If it fails, everything that it opened is closed."""
    refuse_green_threads()
    me = own_info(rank, size, options.transports)
    rendezvous = Rendezvous(store, name, rank, me, Deadline(timeout))
    with rendezvous.participating() as liveness_socket, ExitStack() as unless_formed:
        infos = rendezvous.exchange_info()
        segments.reclaim_orphans()
        host_ranks = [peer for peer, info in enumerate(infos) if info.kernel == me.kernel]
        elsewhere = [info for info in infos if not rendezvous.shares_network(info)]
        ring_bytes = min(max(_MESH_BYTES // size, _RING_BYTES_RANGE[0]), _RING_BYTES_RANGE[1])
        options = replace(options, ring_bytes=ring_bytes)
        # Each rank has a secret of its own, so that a wrong address cannot lead to a wrong rank.
        options_for = [options.with_secret(info.key.encode()) for info in infos[: rank + 1]]

        spec = shm.spec(len(host_ranks))
        # A rank in another network namespace cannot be passed a memfd, but may see our /dev/shm.
        needs_posix = (me.kernel, me.shm_device) in [(it.kernel, it.shm_device) for it in elsewhere]
        handler = PeerHandler(spec, options_for[rank], infos, needs_posix=needs_posix)
        alike = not elsewhere and all(info.transports == me.transports for info in infos)
        if alike and "uds" in me.transports:  # no pair can end up on tcp, so none need start there
            address: Address = interfaces.abstract_address()
        else:
            address = interfaces.routable_address() if elsewhere else interfaces.loopback_address()
        server = ServerSocket(address, open_to_all_users=True)
        unless_formed.callback(server.close)
        with closing(Acceptor(server, handler)):
            addresses = interfaces.advertised(server.address)
            mapping, placement = _find_placement(rendezvous, host_ranks, options_for, addresses)
            if mapping:
                unless_formed.callback(mapping.close)
            rendezvous.publish(placement)
            placements = [Placement(*each) for each in rendezvous.read_all("placement")]

            if max(Counter(each.leader for each in placements).values()) > _MAX_DOMAIN_RANKS:
                raise ValueError(f"at most {_MAX_DOMAIN_RANKS} ranks of a group can share memory")
            pipes = _connect_pairs(rendezvous, handler, placements, options_for, unless_formed)
            leader = placement.leader
            domain = [peer for peer in host_ranks if placements[peer].leader == leader]
            shared = None
            if len(domain) > 1 and (mapping := mapping or handler.mapping):
                ranks = [(_side(host_ranks, leader, peer), infos[peer].name) for peer in domain]
                # The ranks whose CPU affinities overlap split those CPUs between them.
                sharers = sum(bool(infos[peer].cpus & me.cpus) for peer in host_ranks)
                cpus, allowed = cgroup.usable_cpus(), me.cpus.bit_count()
                shared = Workspace(mapping, ranks, timeout, cpus / sharers, cpus >= allowed)
        unless_formed.pop_all()
    return Topology(infos, placements, domain, pipes, shared, rendezvous.prefix, liveness_socket)


def _side(host_ranks: list[int], leader: int, rank: int) -> int:
    """Return a rank's side in its leader's segment. The leader is side 0."""
    return host_ranks.index(rank) - host_ranks.index(leader)


def _find_placement(
    rendezvous: Rendezvous, host_ranks: list[int], options_for: list[Options], addresses: list[str]
) -> tuple[Mapping | None, Placement]:
    """Join the first lower leader whose workspace can be mapped, or else become a leader."""
    rank = rendezvous.rank
    lower = host_ranks[: host_ranks.index(rank)]
    spec, refusals = shm.spec(len(host_ranks)), []
    for leader in lower:
        if (theirs := Placement(*rendezvous.read("placement", leader))).leader != leader:
            continue
        side = _side(host_ranks, leader, rank)
        # The first rank to join fixes the workspace's transport, so they take turns until one has.
        for peer in lower[lower.index(leader) + 1 :]:
            if Placement(*rendezvous.read("placement", peer)).leader == leader:
                break
        with rendezvous.connecting_to(leader):
            mapping, attempts = join_workspace(
                theirs.addresses, spec, side, options_for[leader], rendezvous.deadline
            )
        if mapping:
            return mapping, Placement(
                leader, attempts[-1].transport, attempts[-1].reason, addresses
            )
        reasons = ". ".join(f"{each.transport}: {each.reason}" for each in attempts)
        refusals.append(f"rank {rank} cannot share memory with rank {leader}. {reasons}")
    return None, Placement(rank, "", next(iter(refusals), ""), addresses)


def _connect_pairs(
    rendezvous: Rendezvous,
    handler: PeerHandler,
    placements: list[Placement],
    options_for: list[Options],
    cleanup: ExitStack,
) -> dict[int, RankPipe]:
    """Connect to every lower rank, accept every higher one, and return the pipes by rank."""
    rank, deadline, infos, pipes = rendezvous.rank, rendezvous.deadline, handler.infos, {}

    async def pair(peer: int) -> None:
        addresses, options = placements[peer].addresses, options_for[peer]
        with rendezvous.connecting_to(peer):
            pipes[peer] = await connect_pair(addresses, infos[peer], rank, options, deadline)
        cleanup.callback(pipes[peer]._abort)

    # With many handshakes under way, each wake-up serves several. But each may have a descriptor
    # in transit, and the kernel holds all of a user's, from every rank, to the limit on open files.
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    run_all([pair(peer) for peer in range(rank)], max(open_files // 4 // len(infos), 1))
    rendezvous.check_claim()
    rendezvous.publish(None)
    rendezvous.read_all("paired")
    higher = range(rank + 1, len(infos))
    if not handler.paired.wait_for(lambda: len(handler.pipes) == len(higher), deadline):
        missing = (infos[peer].name for peer in higher if peer not in handler.pipes)
        raise TimeoutError(f"timed out: {' and '.join(missing)} did not connect")
    for peer in higher:
        pipes[peer] = handler.pipes.pop(peer)
        cleanup.callback(pipes[peer]._abort)
    return dict(sorted(pipes.items()))
