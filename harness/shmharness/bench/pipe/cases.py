"""The cases of the pipe benchmark."""

from shmharness.bench.results import OURS, Case

SOCKET, MPI, ICEORYX = "unix socket", "mpi4py", "iceoryx2"
COPYING = "shmtransport, copying"
_ALL = (OURS, MPI, ICEORYX, SOCKET)
# Open MPI and iceoryx2 poll without a pause by default, so they are left out where ranks
# outnumber CPUs.
_BLOCKING = (OURS, SOCKET)

CASES = (
    Case("64 B round trip", "latency", 64, 500, _ALL),
    Case("4 KiB round trip", "latency", 4 << 10, 500, _ALL),
    Case("1 MiB stream", "stream", 1 << 20, 64, _ALL),
    Case("64 MiB stream", "stream", 64 << 20, 4, _ALL),
    Case("6 MB frame in place", "stream", 1920 * 1080 * 3, 64, (OURS, ICEORYX, COPYING)),
    Case("token round 8 processes", "latency", 64, 100, _BLOCKING, ranks=8),
    Case("64 B round trip, one CPU", "latency", 64, 500, _BLOCKING, cpus=1),
)
