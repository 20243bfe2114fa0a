"""Decides whether a container needs more than the default /dev/shm, whatever file describes it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from shmharness.diagnose.findings import Confidence
from shmharness.diagnose.lint.nodes import Node
from shmharness.util.sizes import parse_size

DEFAULT_BYTES = 64 << 20

_COMMAND_KEYS = ("entrypoint", "command", "args")

_LOADERS = "DataLoader workers and NCCL soon fill a small one, and die of a bus error or ENOSPC."
_BROWSERS = "A browser keeps its pages there, and crashes when it is full."
_STORE = "Its object store lives there, and otherwise falls back to disk or refuses to start."
_QUERIES = "Parallel queries and index builds then fail: could not resize shared memory segment."

_HEAVY_ON_ACCELERATORS = (
    r"torch|vllm|sglang|triton|deepspeed|nccl|nemo\b|megatron|horovod|text-generation-inference"
)
# These only report on a device or a program.
_PROBE = (
    r"\S*(dcgm|vector-?add|device-plugin).*"
    r"|\S+( \S*sh -c)?( (nvidia|rocm|hl)-smi( -\S+)*|( \S+)? --(version|help))"
)
_LAUNCHER = (
    r"\btorchrun\b|torch\.distributed\.(run|launch)|accelerate launch|-parallel-size[= ][2-9]"
)
_LOADER_WORKERS = r"[-_.]workers[= ]+[1-9]"
_SELENIUM = r"sele(nium|niumhq|niarm)/(standalone|node)-(chrom|firefox|edge|all-browsers)"
_OTHER_BROWSER = r"^\S*(playwright|cypress/(included|browsers))|\b(playwright test|cypress run)\b"
_POSTGRES = r"^(\S*/)?(postgres(ql)?|postgis|pgvector|timescaledb(-ha)?)([:@\s]|$)"
_PARALLEL_WORK = r"max_parallel_\w+=[1-9]"


class Accelerator(NamedTuple):
    """The setting with which a container asks for GPUs or other accelerators."""

    node: Node
    is_several: bool = False


class Need(NamedTuple):
    """Why a container needs a large /dev/shm. `node` is the setting that shows it."""

    node: Node
    reason: str
    effect: str
    confidence: Confidence
    bytes: int = 0  # if the program's own settings say how much


def largest_need(needs: Iterable[Need | None]) -> Need | None:
    """Return the need that decides the size of a /dev/shm which several containers share."""
    return max(filter(None, needs), key=lambda need: need.bytes, default=None)


def is_several(count: str | None) -> bool:
    """Return whether a count of devices, as it is written, is known to be more than one."""
    return bool(re.fullmatch(r"[2-9]|\d\d+", count or ""))


def need_of(
    container: Node, accelerator: Accelerator | None, *, is_in_cluster: bool = False
) -> Need | None:
    """Return the surest need of a Compose service or a Kubernetes container, if it has one."""
    command = " ".join(word for key in _COMMAND_KEYS for word in container[key].words)
    program = " ".join([*container["image"].words, *command.split()]).lower()
    if re.fullmatch(_PROBE, program):
        return None
    need = _need_of_software(container, program, bool(command), is_in_cluster)
    if not accelerator:
        return need
    # Many programs use one GPU and no shared memory, so a GPU alone makes it only possible.
    is_likely = accelerator.is_several or re.search(_HEAVY_ON_ACCELERATORS, program)
    confidence: Confidence = "likely" if is_likely else "possible"
    if need and need.confidence == "likely" and (need.bytes or not is_likely):
        return need
    return Need(accelerator.node, "uses a GPU or another accelerator", _LOADERS, confidence)


def _need_of_software(
    container: Node, program: str, has_command: bool, is_in_cluster: bool
) -> Need | None:
    node = container["image"] or container["command"] or container
    settings = " ".join([program, *container["environment"].words, *container["env"].words])
    if "disable-dev-shm-usage" not in settings:
        if re.search(_SELENIUM, program) and (not has_command or "entry_point" in program):
            return Need(node, "runs a browser for Selenium", _BROWSERS, "likely")
        if re.search(_OTHER_BROWSER, program):  # their Chromium can do without, unlike the others
            return Need(node, "runs browser tests", _BROWSERS, "possible")
    if (
        re.search(r"\bray start\b|^\S*rayproject/ray.* python", program)
        and "plasma-directory" not in program
    ):
        store = _size_after("--object-store-memory[= ]", program)
        return Need(node, "runs Ray", _STORE, "likely" if store else "possible", store)
    has_workers = re.search(_LOADER_WORKERS, program)
    if re.search(_LAUNCHER, program):
        return Need(node, "runs PyTorch workers", _LOADERS, "likely" if has_workers else "possible")
    if has_workers and "pytorch" in program:
        return Need(node, "runs PyTorch with workers", _LOADERS, "possible")
    if re.search(_POSTGRES, program) and not re.search(r"shared_memory_type=(mmap|sysv)", program):
        memory = _size_after("work_mem=", program)
        signs = bool(memory) + bool(re.search(_PARALLEL_WORK, program))
        # Parallel queries are on by default, but outside a cluster most databases hold test data.
        if signs or (is_in_cluster and not has_command):
            confidence: Confidence = "likely" if signs > 1 else "possible"
            # pgvector builds an index in one segment of the size of maintenance_work_mem.
            segment = memory if "vector" in program else 0
            return Need(node, "runs PostgreSQL", _QUERIES, confidence, segment)
    return None


def _size_after(option: str, program: str) -> int:
    """Return the largest size that follows the option, or 0 if the default /dev/shm holds it."""
    sizes = re.findall(rf"{option}['\"]?([0-9]{{1,20}}(?:[kmgt]b)?)\b", program)
    return max((size for size in map(parse_size, sizes) if size > DEFAULT_BYTES), default=0)
