"""What the benchmarks measure, and the ratios that they aim for."""

from dataclasses import dataclass
from typing import Literal

OURS, SOCKET, MPI, ICEORYX = "shmtransport", "unix socket", "mpi4py", "iceoryx2"
VLLM, GLOO = "vLLM", "Gloo"
CONTENDERS = (OURS, MPI, ICEORYX, SOCKET)


@dataclass(frozen=True)
class Case:
    name: str
    pattern: Literal["lap", "stream", "rate"]
    message_bytes: int
    batch: int
    targets: dict[str, float]  # peer: how many times faster we aim to be
    ranks: int = 2
    cpus: int = 2
    contenders: tuple[str, ...] = CONTENDERS

    @property
    def unit(self) -> str:
        return {"lap": "µs", "stream": "GB/s", "rate": "k/s"}[self.pattern]

    def figure(self, seconds: float) -> float:
        if self.pattern == "rate":
            return 1e-3 / seconds
        return seconds * 1e6 if self.pattern == "lap" else self.message_bytes / seconds / 1e9


# Open MPI and iceoryx2 poll without a pause by default, so they sit out where CPUs are short.
_SLEEPERS = (OURS, SOCKET)

PIPE_CASES = (
    Case("64 B round trip", "lap", 64, 500, {MPI: 3, SOCKET: 50}),
    Case("4 KiB round trip", "lap", 4 << 10, 500, {MPI: 5}),
    Case("1 MiB stream", "stream", 1 << 20, 64, {MPI: 3, ICEORYX: 1}),
    Case("64 MiB stream", "stream", 64 << 20, 4, {MPI: 1}),
    Case("token round 8 processes", "lap", 64, 100, {SOCKET: 5}, ranks=8, contenders=_SLEEPERS),
    Case("64 B round trip, one CPU", "lap", 64, 500, {SOCKET: 1}, cpus=1, contenders=_SLEEPERS),
)

_STOCK_SHM, _STOCK_UV = (
    [f"{transport} + {channel}" for channel in ("basic", "cma", "mpt_uv")]
    for transport in ("shm", "uv")
)
RPC_CONTENDERS = (OURS, *_STOCK_SHM, *_STOCK_UV)
_EMPTY_TARGETS = dict.fromkeys(_STOCK_SHM, 1.0) | dict.fromkeys(_STOCK_UV, 2.0)
_TENSOR_TARGETS = dict.fromkeys(_STOCK_SHM + _STOCK_UV, 1.0)

RPC_CASES = (
    Case("empty call", "lap", 0, 50, _EMPTY_TARGETS, contenders=RPC_CONTENDERS),
    Case("1 MiB tensor", "lap", 1 << 20, 20, _TENSOR_TARGETS, contenders=RPC_CONTENDERS),
    Case("64 MiB tensor", "lap", 64 << 20, 1, _TENSOR_TARGETS, contenders=RPC_CONTENDERS),
)
