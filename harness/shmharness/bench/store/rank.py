"""The master and the clients of the store benchmark."""

import gc
import os
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed

from shmharness.bench.ranks import Rank
from shmharness.bench.results import OURS, Case
from shmharness.bench.store import ADDS, PAIRS, PREFIXED_GETS, SETS, TCP_STORE
from shmharness.bench.timing import Batches, idle_percent
from shmtransport.pytorch import Store

dist: Any = torch.distributed
_HOST, _COUNTER = "127.0.0.1", "shared counter"
gc.collect()  # in the fork server, or the master could inherit a full collection that is due


def main(
    me: Rank,
    controls: Sequence[tuple[Connection, Connection]],
    contender: str,
    cases: Sequence[Case],
    seconds: float,
) -> list[float]:
    """Run the master on rank 0, and a client on each other rank, which has one of `controls`."""
    if not me.rank:
        return _serve(contender, [own for own, _ in controls], cases, seconds)
    master = controls[me.rank - 1][1]
    store = _open(contender, master.recv(), is_master=False)
    master.send(None)
    for case in iter(master.recv, None):
        master.send(_time_case(store, case, seconds, master))
    return []


def _serve(
    contender: str, clients: list[Connection], cases: Sequence[Case], seconds: float
) -> list[float]:
    def ask(some: list[Connection], request: object) -> list[Any]:
        for client in some:
            client.send(request)
        return [client.recv() for client in some]

    store, figures = _open(contender, 0, is_master=True), []
    ask(clients, store.port)
    for case in cases:
        store.set(_COUNTER, "0")
        store.check([_COUNTER])  # which returns once the master has applied the set
        ask(active := clients[: case.ranks - 1], case)
        medians, counts, starts, ends = zip(*ask(active, None), strict=True)
        added = sum(counts) * case.batch if case.name.startswith(ADDS.name) else 0
        if (total := store.add(_COUNTER, 0)) != added:
            raise SystemExit(f"{added} adds of 1 gave a total of {total}")
        # Clients that share CPUs take turns, so only their total shows what the master served.
        batch = medians[0] if len(medians) == 1 else (max(ends) - min(starts)) / sum(counts)
        figures.append(batch / case.batch)
    figures.append(idle_percent(time.sleep, max(seconds, 0.1)))
    for client in clients:
        client.send(None)
    return figures


def _open(contender: str, port: int, *, is_master: bool) -> Any:
    if contender == TCP_STORE:
        return dist.TCPStore(_HOST, port, None, is_master, use_libuv=True)
    transport = "shm-memfd" if contender == OURS else "tcp"
    return Store(_HOST, port, None, is_master, transports=[transport])


def _time_case(
    store: Any, case: Case, seconds: float, master: Connection
) -> tuple[float, int, float, float]:
    """Return the median seconds of a batch, the number of batches, and their start and end."""
    if case == PREFIXED_GETS:
        store = dist.PrefixStore("group", store)
    keys = [f"key-{os.getpid()}-{number}" for number in range(case.batch)]
    value = os.urandom(case.message_bytes)
    store.multi_set(keys, [value] * len(keys))
    store.get(keys[-1])
    master.send(None)
    master.recv()  # so that no client is timed while another still prepares
    runs = {SETS.name: _sets, PAIRS.name: _pairs, ADDS.name: _adds}
    run_batch = runs.get(case.name.partition(",")[0], _gets)
    batches, count, start = Batches(seconds), 0, time.monotonic()
    while batches.wants_more():
        if run_batch is not _gets:
            value = os.urandom(case.message_bytes)
        with batches:
            last = run_batch(store, keys, value)
        if last != value:
            raise SystemExit("what came back is not what was set or added")
        count += 1
    return batches.median(), count, start, time.monotonic()


def _sets(store: Any, keys: list[str], value: bytes) -> Any:
    for key in keys:
        store.set(key, value)
    return store.get(keys[-1])  # a set has no response, so this shows that all were applied


def _gets(store: Any, keys: list[str], _: bytes) -> Any:
    for key in keys:
        last = store.get(key)
    return last


def _adds(store: Any, keys: list[str], value: bytes) -> Any:
    counts = [store.add(_COUNTER, 1) for _ in keys]
    return counts == sorted(set(counts)) and value


def _pairs(store: Any, keys: list[str], value: bytes) -> Any:
    for key in keys:
        store.set(key, value)
        last = store.get(key)
    return last
