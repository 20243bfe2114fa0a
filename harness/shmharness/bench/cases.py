"""What `bench pipe` measures, and the ratios that it aims for."""

from dataclasses import dataclass
from typing import Literal

OURS, SOCKET, MPI, ICEORYX = "shmtransport", "unix socket", "mpi4py", "iceoryx2"
CONTENDERS = (OURS, MPI, ICEORYX, SOCKET)
IDLE_TARGET_PERCENT = 1.0


@dataclass(frozen=True)
class Case:
    name: str
    pattern: Literal["lap", "stream"]
    message_bytes: int
    batch: int
    targets: dict[str, float]  # peer: how many times faster we aim to be
    ranks: int = 2
    cpus: int = 2
    contenders: tuple[str, ...] = CONTENDERS

    @property
    def unit(self) -> str:
        return "µs" if self.pattern == "lap" else "GB/s"

    def figure(self, seconds: float) -> float:
        return seconds * 1e6 if self.pattern == "lap" else self.message_bytes / seconds / 1e9


# Open MPI and iceoryx2 poll without a pause by default, so they sit out where CPUs are short.
_SLEEPERS = (OURS, SOCKET)

CASES = (
    Case("64 B round trip", "lap", 64, 500, {MPI: 3, SOCKET: 50}),
    Case("4 KiB round trip", "lap", 4 << 10, 500, {MPI: 5}),
    Case("1 MiB stream", "stream", 1 << 20, 64, {MPI: 3, ICEORYX: 1}),
    Case("64 MiB stream", "stream", 64 << 20, 4, {MPI: 1}),
    Case("token round 8 processes", "lap", 64, 100, {SOCKET: 5}, ranks=8, contenders=_SLEEPERS),
    Case("64 B round trip, one CPU", "lap", 64, 500, {SOCKET: 1}, cpus=1, contenders=_SLEEPERS),
)
