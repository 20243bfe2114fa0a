"""The cases of the training benchmark."""

from shmharness.bench.results import GLOO, OURS, Case

NOOP = "noop_hook"
# No backend in Python can beat these: one only waits for the slower rank, and one only copies.
NO_SUM, BARE_PIPE = "a barrier in place of the sum", "our pipe alone"
ONE_THREAD = "ours, torch on one thread"  # no OpenMP thread then spins after the write

_REDUCERS = (OURS, GLOO, ONE_THREAD)
_DDP = (OURS, GLOO, NOOP, NO_SUM)

# For DDP, `message_bytes` is the size of one layer's weights.
DDP_SMALL = Case("DDP step, small layers", "latency", 4 * 128**2, 8, _DDP, floor=NOOP)
DDP_LARGE = Case("DDP step, large layers", "latency", 4 * 1024**2, 3, _DDP, floor=NOOP)
RECV = Case("send to recv, 4 MiB", "latency", 4 << 20, 4, (OURS, GLOO, BARE_PIPE))
IRECV = Case("send to irecv, 4 MiB", "latency", 4 << 20, 4, (OURS, GLOO, BARE_PIPE))
FRESH = Case("all_reduce after a write, 16 MB", "latency", 16 << 20, 4, _REDUCERS)
WITH_WRITE = Case("all_reduce and the write, 16 MB", "latency", 16 << 20, 4, _REDUCERS)

CASES = (DDP_SMALL, DDP_LARGE, RECV, IRECV, FRESH, WITH_WRITE)
