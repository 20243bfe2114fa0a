"""What the ranks of a group tell each other through the store while it forms."""

import contextlib
import errno
import json
import os
import socket
import time
from collections.abc import Iterator
from typing import Any

from shmtransport._errors import PeerDiedError, TransportError
from shmtransport._options import Deadline
from shmtransport._sockets import new_socket

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.0002, 0.02


class _ToldError(Exception):
    """Another rank's failure, which is passed on in its own words."""


class Noticeboard:
    """Each rank posts once on each topic, in their order.

    `beacon` names an abstract socket that stays open until this rank has posted its last.
    """

    def __init__(self, store: Any, name: str, rank: int, deadline: Deadline) -> None:
        self._store = store
        self._deadline = deadline
        self._rank = rank
        # Counted, so that a later group of that name does not read this one's notices.
        generation = store.add(f"shmtransport/group/{name}/{rank}", 1)
        self._prefix = f"shmtransport/group/{name}/{generation}"
        self._topics = ["card", "address", "berth", "paired"]
        self._notices: dict[str, Any] = {}
        self._watched: dict[int, tuple[str, str]] = {}
        self.beacon = f"\0shmtransport-{os.urandom(16).hex()}"

    def watch(self, rank: int, name: str, beacon: str) -> None:
        """Notice the death of a rank that is in this network namespace."""
        self._watched[rank] = name, beacon

    def post(self, notice: object) -> None:
        self._set(self._topics.pop(0), {"notice": notice})

    def _set(self, topic: str, content: object) -> None:
        self._store.set(f"{self._prefix}/{topic}/{self._rank}", json.dumps(content).encode())

    def read(self, topic: str, rank: int) -> Any:
        key = f"{self._prefix}/{topic}/{rank}"
        if key not in self._notices:
            try:
                self._await(key, rank)
                content = json.loads(self._store.get(key))
            except Exception as error:
                error.add_note(f"Rank {self._rank} was waiting for rank {rank} to join the group.")
                raise
            if "trouble" in content:
                raise _ToldError(content["trouble"])
            self._notices[key] = content["notice"]
        return self._notices[key]

    def _await(self, key: str, rank: int) -> None:
        if rank not in self._watched:
            self._store.wait([key], self._deadline.for_a_store())
            return
        # Not short waits: each one that timed out would have torch's stores log a warning.
        (name, beacon), pause = self._watched[rank], _FIRST_PAUSE_SECONDS
        while not self._store.check([key]):
            if _is_out(beacon) and not self._store.check([key]):
                raise self._death_of(rank)
            if self._deadline.passed:
                raise TimeoutError(f"timed out: {name} has stalled while the group forms")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    @contextlib.contextmanager
    def visiting(self, rank: int) -> Iterator[None]:
        """A neighbour whose door is shut has died, or is about to post why it gave up."""
        try:
            yield
        except ConnectionRefusedError:
            if rank in self._watched:
                self.read("paired", rank)
                raise self._death_of(rank) from None
            raise

    def _death_of(self, rank: int) -> Exception:
        return PeerDiedError(f"{self._watched[rank][0]} died, or gave up, while the group formed")

    @contextlib.contextmanager
    def attending(self) -> Iterator[None]:
        """Whatever ends this rank's part, the others learn of it."""
        with contextlib.ExitStack() as lit:
            try:
                beacon = lit.enter_context(new_socket(socket.AF_UNIX))
                beacon.bind(self.beacon)
                beacon.listen(0)
                yield
            except _ToldError as error:
                self._post_trouble(str(error))
                raise TransportError(str(error)) from None
            except BaseException as error:
                what = f"{type(error).__name__}: {error}"
                self._post_trouble(f"rank {self._rank} could not join the group: {what}")
                raise

    def _post_trouble(self, trouble: str) -> None:
        with contextlib.suppress(Exception):  # the store may be what failed
            for topic in self._topics:
                self._set(topic, {"trouble": trouble})


def _is_out(beacon: str) -> bool:
    with new_socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(beacon) == errno.ECONNREFUSED
