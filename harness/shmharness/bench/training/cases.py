"""The cases of the training benchmark."""

from shmharness.bench.results import GLOO, OURS, Case

NOOP = "noop_hook"
# No backend can beat these: one waits for the slower rank, and the other only copies the bytes.
NOOP_IN_STEP, BARE_PIPE = "noop_hook and a barrier", "our pipe alone"
ONE_THREAD = "ours, torch on one thread"  # no OpenMP thread then spins after the write

_REDUCERS = (OURS, GLOO, ONE_THREAD)
_DDP = (OURS, GLOO, NOOP, NOOP_IN_STEP)

# For DDP, `message_bytes` is the size of one layer's weights.
DDP_SMALL = Case("DDP step, small layers", "latency", 4 * 128**2, 8, _DDP, floor=NOOP)
DDP_LARGE = Case("DDP step, large layers", "latency", 4 * 1024**2, 3, _DDP, floor=NOOP)
RECV = Case("send to recv, 4 MiB", "latency", 4 << 20, 4, (OURS, GLOO, BARE_PIPE))
IRECV = Case("send to irecv, 4 MiB", "latency", 4 << 20, 4, (OURS, GLOO))
FRESH = Case("all_reduce after a write, 16 MB", "latency", 16 << 20, 4, _REDUCERS)
WITH_WRITE = Case("all_reduce and the write, 16 MB", "latency", 16 << 20, 4, _REDUCERS)

CASES = (DDP_SMALL, DDP_LARGE, RECV, IRECV, FRESH, WITH_WRITE)
