"""One rank of the group benchmark. It starts with its modules imported, so they are not timed."""

import gc
import time
from multiprocessing.queues import SimpleQueue
from typing import Any

import torch.distributed

from shmharness.bench.ranks import Rank
from shmharness.bench.results import OURS
from shmtransport import Group, Store

dist: Any = torch.distributed
# The fork server runs this. Importing torch can leave a full collection due, and every rank would
# inherit that debt. The collector stays on in the ranks.
gc.collect()


def form(me: Rank, ports: "SimpleQueue[int]", contender: str) -> float:
    """Return the CPU seconds that all ranks take to open a store and form a group on it."""
    began, open_store = time.process_time(), Store if contender == OURS else dist.TCPStore
    store = open_store("127.0.0.1", ports.get() if me.rank else 0, None, not me.rank)
    for _ in range(0 if me.rank else me.size - 1):
        ports.put(store.port)
    if contender == OURS:
        group = Group(store, me.rank, me.size)
    else:
        dist.init_process_group("gloo", store=store, rank=me.rank, world_size=me.size)
        dist.barrier()  # `Group` ends with one too
    totals = torch.tensor([time.process_time() - began, 1])
    if contender == OURS:
        with group:
            group.all_reduce(totals.numpy())
    else:
        dist.all_reduce(totals)
    if totals[1] != me.size:
        raise SystemExit(f"{me.size} ranks added up to {totals[1]}")
    return float(totals[0])
