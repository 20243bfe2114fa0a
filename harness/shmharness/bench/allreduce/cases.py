"""What the all_reduce benchmark measures, and the ratios that it aims for."""

from dataclasses import dataclass

from shmharness.bench.cases import GLOO, OURS, Case

DEEPSPEED, MPI = "DeepSpeed", "Open MPI"
# The same bytes with less arithmetic, for processors that DeepSpeed has no bf16 kernel for.
DEEPSPEED_FP32 = "DeepSpeed in fp32"
UNSLICED, ONE_THREAD = "ours, unsliced", "ours, one thread"

_SIZES = {"32 KB": 32 << 10, "128 KB": 128 << 10, "512 KB": 512 << 10}
_SIZES |= {"16 MB": 16 << 20, "64 MB": 64 << 20}


@dataclass(frozen=True)
class Collective(Case):
    dtype: str = "float32"
    through_dist: bool = False


def _case(
    what: str,
    size: str,
    peers: dict[str, float | None],
    ranks: int = 2,
    cpus: int = 2,
    dtype: str = "float32",
    through_dist: bool = False,
) -> Collective:
    targets = {peer: target for peer, target in peers.items() if target}
    name, contenders = f"{what}, {size}", (OURS, *peers)
    return Collective(
        name, "lap", _SIZES[size], 1, targets, contenders, ranks, cpus, dtype, through_dist
    )


CASES = (
    *(_case("direct fp32", size, {DEEPSPEED: 1.7, MPI: 1.7}) for size in _SIZES),
    *(
        _case("direct bf16", size, {DEEPSPEED: 1.3, DEEPSPEED_FP32: None}, dtype="bfloat16")
        for size in _SIZES
    ),
    *(
        _case("dist fp32", size, {GLOO: 20 if _SIZES[size] <= 512 << 10 else 8}, through_dist=True)
        for size in _SIZES
    ),
    _case("4 ranks on 2 CPUs", "32 KB", {MPI: 3, DEEPSPEED: None, GLOO: None}, ranks=4),
    *(_case("slices, 2 ranks", size, {UNSLICED: None}) for size in ("128 KB", "16 MB")),
    *(_case("slices, 4 ranks", size, {UNSLICED: None}, ranks=4) for size in ("128 KB", "16 MB")),
    *(
        _case("threads, 2 ranks on 4 CPUs", size, {ONE_THREAD: None}, cpus=4)
        for size in ("512 KB", "64 MB")
    ),
)
