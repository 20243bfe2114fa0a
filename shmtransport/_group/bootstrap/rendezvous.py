"""How the ranks of a group exchange values through a store that may hold earlier attempts.

Each process takes the next number from its rank's counter. That number is its claim on the rank,
and everything that it publishes goes under it, so no attempt can read another's keys by mistake.
Ranks may have been restarted different numbers of times, so they must learn each other's numbers:

1. A process waits until the previous claim on its rank is over. If both are still forming a group,
   both fail. If the previous one's group is open, the new one fails, unless its own process has
   formed a group of that name before.
2. Rank 0's number is the generation. The other ranks write their numbers in the newest generation.
3. Rank 0 publishes all the numbers as the roster. A rank trusts only a roster with its own number.

A store cannot tell that a process has died. So each rank listens on an abstract unix socket, which
the kernel closes when it dies, and the ranks in its network namespace probe that while they wait.
"""

import contextlib
import errno
import functools
import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from shmtransport import _errors
from shmtransport._errors import MismatchError, PeerDiedError, ProtocolError, TransportError
from shmtransport._net import interfaces
from shmtransport._net.sockets import new_socket
from shmtransport._options import Deadline
from shmtransport._os.segments import SHM_DIRECTORY
from shmtransport._os.waiting import WaitLogger
from shmtransport._protocol.handshake import VERSIONS

T = TypeVar("T")

# Every release since 0.1.0 looks for a rank's protocol versions under these two names. If either
# changed, ranks of different releases would time out instead of raising ProtocolError.
_INFO_TOPIC, _VALUE_KEY = "card", "notice"
_TOPICS = ["card", "placement", "paired"]
_RANK_0_TOPICS = [each for topic in _TOPICS for each in (topic, f"{topic}-list")]
_RANK_0_TOPICS.insert(1, "roster")
_PAUSE_PER_RANK, _LONGEST_PAUSE_SECONDS = 0.0002, 0.1
# A previous claim that cannot be probed is presumed dead if it does not react within this time.
_PREVIOUS_CLAIM_SECONDS = 2.0
_OVER, _CONFLICT = 1, 2  # these are added to a claim's counter "over"
_RELAYED_TYPES = (_errors.AuthenticationError, MismatchError, PeerDiedError, ProtocolError)
_formed_before: set[tuple[int, str]] = set()  # by pid and name


class RankInfo(NamedTuple):
    """What a rank publishes about itself. In every release, `versions` comes first."""

    versions: list[int]
    size: int
    name: str
    kernel: str  # this and `network` are from `interfaces.place`
    network: int
    shm_device: int | None  # the device of /dev/shm
    cpus: int  # a bit mask, which keeps the list of all infos under TCPStore's 8 MiB
    key: str  # the secret that a rank must prove in order to connect to this one
    liveness_socket: str  # an abstract name that is open until the group closes, or fails to form
    transports: list[str]  # those that it allows


class _RelayedError(Exception):
    """Another rank's failure. Its arguments are the name of the error's type, and its message."""


class Rendezvous:
    """One process's claim on a rank, and its view of what the other ranks have published.

    Within `participating`, call `exchange_info`, and then `publish` and `read_all` for each
    remaining topic.
    """

    def __init__(
        self, store: Any, name: str, rank: int, info: RankInfo, deadline: Deadline
    ) -> None:
        self._store = store
        self._root = f"shmtransport/group/{name}"
        self.rank = rank
        self.deadline = deadline
        self._info = info
        self._numbers: dict[int, int] = {}  # the number of each rank's claim
        self._topics = list(_TOPICS if rank else _RANK_0_TOPICS)
        self._cache: dict[str, Any] = {}
        self._watched: dict[int, RankInfo] = {}
        self._has_conflict = False

    @property
    def prefix(self) -> str:
        """A prefix for keys that only this generation uses."""
        return f"{self._root}/{self._numbers[0]}"

    @contextlib.contextmanager
    def participating(self) -> Iterator[socket.socket]:
        """Claim the rank until the yielded socket is closed, and publish any error of the block."""
        with contextlib.ExitStack() as unless_formed:
            liveness = unless_formed.enter_context(new_socket(socket.AF_UNIX))
            liveness.bind(self._info.liveness_socket)
            liveness.listen(0)
            self._numbers[self.rank] = self._store.add(f"{self._root}/{self.rank}", 1)
            try:
                yield liveness
            except _RelayedError as error:
                self._publish_error(*error.args)
                kinds = {kind.__name__: kind for kind in _RELAYED_TYPES}
                raise kinds.get(error.args[0], TransportError)(error.args[1]) from None
            except BaseException as error:
                kind = type(error).__name__
                message = f"rank {self.rank} could not join the group: {kind}: {error}"
                self._publish_error(kind, message)
                raise
            self._store.add(self._key("over", self.rank), _OVER)
            _formed_before.add((os.getpid(), self._root))
            unless_formed.pop_all()

    def _publish_error(self, kind: str, message: str) -> None:
        with contextlib.suppress(Exception):  # the store may be what failed
            for topic in [*self._topics, "error"]:
                self._set(self._key(topic, self.rank), {"error": message, "type": kind})
            # Unlike `set`, this waits for a response, so the store has the error before we exit.
            self._store.add(self._key("over", self.rank), _OVER + _CONFLICT * self._has_conflict)

    def exchange_info(self) -> list[RankInfo]:
        """Agree on the generation, and return the `RankInfo` of every rank."""
        self.publish(self._info)
        self._await_previous_claim()
        if self.rank == 0:
            self._publish_roster()
        else:
            self._await_roster()
        return [self._watch(rank, fields) for rank, fields in enumerate(self.read_all(_INFO_TOPIC))]

    def _await_previous_claim(self) -> None:
        number, deadline = self._numbers[self.rank] - 1, Deadline(_PREVIOUS_CLAIM_SECONDS)
        while number and not deadline.passed:
            info = self._peek_info(self.rank, number)
            is_alive = info and self.shares_network(info) and not _is_gone(info)
            state = self._store.add(self._key("over", self.rank, number), 0)
            is_first_group = (os.getpid(), self._root) not in _formed_before
            if state > _OVER or (is_alive and (is_first_group or not state)):
                raise self._conflict_error(info)
            if state or (info and self.shares_network(info)):
                return
            time.sleep(_LONGEST_PAUSE_SECONDS / 10)

    def check_claim(self) -> None:
        """Raise if a later process has claimed this rank."""
        latest = self._store.add(f"{self._root}/{self.rank}", 0)
        if latest != self._numbers[self.rank]:
            self._has_conflict = True
            raise self._conflict_error(self._peek_info(self.rank, latest))

    def _conflict_error(self, other: RankInfo | None) -> Exception:
        return MismatchError(
            f"two processes claim one rank: {self._info.name} and "
            f"{other.name if other else 'another'}. Give each its own rank, and give groups that "
            "form on one store at the same time different names"
        )

    def _publish_roster(self) -> None:
        entries = {rank: f"{self.prefix}/joined/{rank}" for rank in range(1, self._info.size)}
        for rank, key in entries.items():
            self._await(rank, functools.partial(self._store.check, [key]))
            self._numbers[rank] = self._get(key)
            self._watch(rank, self.read(_INFO_TOPIC, rank))
        # A rank may have been restarted while a later one was awaited.
        self._numbers |= {rank: self._get(key) for rank, key in entries.items()}
        self.publish([self._numbers[rank] for rank in range(self._info.size)])

    def _await_roster(self) -> None:
        seen: set[int] = set()
        joined: list[int] = []

        def find_roster() -> list[int] | None:
            latest = self._store.add(f"{self._root}/0", 0)
            if latest and latest not in seen:
                seen.add(latest)
                # A generation that already has its roster belongs to an earlier attempt.
                if not self._store.check([self._key("roster", 0, latest)]):
                    self._set(f"{self._root}/{latest}/joined/{self.rank}", self._own_number)
                    joined.append(latest)
            for generation in joined:
                if roster := self._roster_with_this_rank(generation):
                    return roster
            # Watch rank 0 only once it is seen alive: a dead one may be from an earlier attempt.
            info = self._peek_info(0, latest) if latest in joined else None
            if info and self.shares_network(info) and not _is_gone(info):
                self._watched[0] = info
            return None

        self._numbers = dict(enumerate(self._await(0, find_roster)))
        self._watch(0, self.read(_INFO_TOPIC, 0))

    @property
    def _own_number(self) -> int:
        return self._numbers[self.rank]

    def _roster_with_this_rank(self, generation: int) -> list[int] | None:
        key = self._key("roster", 0, generation)
        if not self._store.check([key]):
            return None
        roster: list[int] = self._get_value(key)
        self._check_size(0, len(roster))
        return roster if roster[self.rank] == self._own_number else None

    def _watch(self, rank: int, fields: list[Any]) -> RankInfo:
        """Check a rank's info, and from then on watch for its death where that is possible."""
        info = self._parse_info(rank, fields)
        self._check_size(rank, info.size)
        self._watched.pop(rank, None)
        if self.shares_network(info):
            self._watched[rank] = info
        return info

    def _peek_info(self, rank: int, number: int) -> RankInfo | None:
        """Return the info of that claim, if it has been published, without waiting."""
        key = self._key(_INFO_TOPIC, rank, number)
        fields = self._get(key).get(_VALUE_KEY) if self._store.check([key]) else None
        # Under any other number, a rank of another release may be left from an earlier attempt.
        if fields and (number == self._own_number or set(fields[0]) & set(VERSIONS)):
            return self._parse_info(rank, fields)
        return None

    def _parse_info(self, rank: int, fields: list[Any]) -> RankInfo:
        if not set(fields[0]) & set(VERSIONS):
            raise ProtocolError(
                f"rank {rank} speaks protocol versions {fields[0]} and rank {self.rank} "
                f"{VERSIONS}; install the same release of shmtransport on all"
            )
        return RankInfo(*fields)

    def _check_size(self, rank: int, size: int) -> None:
        if size != self._info.size:
            own = f"rank {self.rank} {self._info.size}"
            raise MismatchError(f"rank {rank} has size {size}, and {own}")

    def shares_network(self, info: RankInfo) -> bool:
        """Return whether that rank is on this host and in this network namespace."""
        return (info.kernel, info.network) == (self._info.kernel, self._info.network)

    def publish(self, value: object) -> None:
        """Publish on this rank's next topic."""
        self._set(self._key(self._topics[0], self.rank), {_VALUE_KEY: value})
        del self._topics[0]

    def read(self, topic: str, rank: int) -> Any:
        """Wait for the value that a rank publishes on the topic, or raise that rank's error."""
        key = self._key(topic, rank)
        if key not in self._cache:
            self._await(rank, lambda: self._store.check([key]))
            self._cache[key] = self._get_value(key)
        return self._cache[key]

    def read_all(self, topic: str) -> list[Any]:
        """Return every rank's value on the topic, or raise any rank's error.

        Rank 0 publishes the whole list, which saves the others a wait for each rank. They rely on
        it only if it would notice any death, or if, as with the infos, every value is there.
        """
        if self.rank and (topic == _INFO_TOPIC or len(self._watched) == self._info.size):
            with contextlib.suppress(TimeoutError):  # the reads below then name the late rank
                return list(self.read(f"{topic}-list", 0))
        values = [self.read(topic, rank) for rank in range(self._info.size)]
        if not self.rank:
            self.publish(values)
        return values

    @contextlib.contextmanager
    def connecting_to(self, rank: int) -> Iterator[None]:
        """Explain a refused connection: the rank has died, or is about to publish its error."""
        try:
            yield
        except ConnectionRefusedError:
            if rank in self._watched:
                self.read("error", rank)
            raise

    def _await(self, rank: int, poll: Callable[[], T | None]) -> T:
        """Call `poll` until it returns something, while watching `rank` for its death.

        A store's own `wait` would not notice a death, and torch's logs every wait that times out.
        """
        cause = f"rank {self.rank} is waiting for rank {rank} to join the group"
        began, log_wait = time.monotonic(), WaitLogger(lambda: cause)
        try:
            while not (found := poll()):
                if rank in self._watched and _is_gone(self._watched[rank]) and not poll():
                    raise self._death_of(rank)
                if rank not in self._numbers:  # a rank of 0.1.0 would never join a generation
                    self._peek_info(rank, self._own_number)
                self.check_claim()
                if self.deadline.passed:
                    break
                log_wait()
                # One master serves every rank's polls, so a larger group polls less often.
                pause = max((time.monotonic() - began) / 8, _PAUSE_PER_RANK * self._info.size)
                time.sleep(min(pause, _LONGEST_PAUSE_SECONDS))
        except Exception as error:
            error.add_note(f"Rank {self.rank} was waiting for rank {rank} to join the group.")
            raise
        if not found:
            raise TimeoutError(f"timed out: {cause}")
        return found

    def _death_of(self, rank: int) -> Exception:
        return PeerDiedError(f"{self._watched[rank].name} died, or gave up, while the group formed")

    def _key(self, topic: str, rank: int, number: int | None = None) -> str:
        return f"{self._root}/{number or self._numbers[rank]}/{topic}/{rank}"

    def _set(self, key: str, content: object) -> None:
        self._store.set(key, json.dumps(content).encode())

    def _get(self, key: str) -> Any:
        return json.loads(self._store.get(key))

    def _get_value(self, key: str) -> Any:
        content = self._get(key)
        if "error" in content:
            raise _RelayedError(content.get("type"), content["error"])
        return content[_VALUE_KEY]


def own_info(rank: int, size: int, transports: Iterable[str]) -> RankInfo:
    """Describe this process as that rank."""
    name = f"rank {rank} (pid {os.getpid()} on {os.uname().nodename!r})"
    device = os.stat(SHM_DIRECTORY).st_dev if os.path.isdir(SHM_DIRECTORY) else None
    cpus, key = sum(1 << cpu for cpu in os.sched_getaffinity(0)), secrets.token_hex(32)
    liveness_socket = f"\0shmtransport-{secrets.token_hex(16)}"
    place = interfaces.place()
    return RankInfo(VERSIONS, size, name, *place, device, cpus, key, liveness_socket, [*transports])


def _is_gone(info: RankInfo) -> bool:
    """Probe the liveness socket of a rank that is in this network namespace."""
    with new_socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(info.liveness_socket) == errno.ECONNREFUSED
