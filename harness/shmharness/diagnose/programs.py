"""The programs that use /dev/shm, and what each can do when the container cannot be changed.

This module is part of `doctor --script`, so it uses only the standard library of Python 3.8.
"""

from __future__ import annotations

import re
from typing import NamedTuple


class Program(NamedTuple):
    """The words that show a program in a log or in a file's name, and its ways out."""

    words: str  # a regular expression, which ignores case
    without: str = ""  # how it does without /dev/shm
    less: str = ""  # how it uses less of it
    by_cause: dict[str, str] = {}  # noqa: RUF012


_MEMFD = "call shmtransport.pytorch.share_over_memfd() at start-up"
_VLLM_PLUGIN = (
    "install shmtransport beside vLLM and set SHMTRANSPORT_VLLM_QUEUE=1, which takes vLLM's queues "
    "out of /dev/shm, though not NCCL or an offloaded KV cache"
)
_NCCL_OFF = "set NCCL_SHM_DISABLE=1, which is slower between GPUs that have no peer-to-peer link"
_FAST_DDS_OFF = "set FASTDDS_BUILTIN_TRANSPORTS=UDPv4 to do without shared memory"

# The first that matches wins, so a library comes before those that it is built on.
PROGRAMS = {
    "PaddlePaddle": Program(
        r"paddle|use_shared_memory|in DataLoader worker\. ",
        "pass use_shared_memory=False to the DataLoader",
    ),
    "MXNet": Program(r"mxnet", "pass thread_pool=True to Gluon's DataLoader"),
    "DataLoader": Program(
        r"dataloader|\btorch_\d|bus error encountered in worker|torch/multiprocessing/red|ancdata",
        f"install shmtransport, and {_MEMFD} or set SHMTRANSPORT_SHARE_OVER_MEMFD=1. With torch "
        "2.12 or later, the DataLoader then needs no /dev/shm. Or pass num_workers=0, which is "
        "slower",
        "use smaller batches, fewer workers or a lower prefetch_factor",
        {
            "worker-hang-or-crash": "run with num_workers=0 to see the worker's own error",
            "fd-or-map-limit": "keep fewer shared tensors alive (clone what you keep from a batch)"
            ', or call torch.multiprocessing.set_sharing_strategy("file_system")',
        },
    ),
    "multiprocessing": Program(
        r"SemLock|synchronize\.py|sem\.mp-|serial mode|\[Errno 38\]",
        "replace multiprocessing's locks, queues and pools with threading.Lock and "
        "ThreadPoolExecutor, or with Process and Pipe. Or, if you have torch 2.12 or later, "
        f"install shmtransport and {_MEMFD}: they then need no /dev/shm",
    ),
    "NCCL": Program(
        r"NCCL (WARN|error)|nccl(-|Shm|System|CommInit)|libnccl",
        _NCCL_OFF,
        by_cause=dict.fromkeys(["shm-not-shared", "shm-removed"], _NCCL_OFF),
    ),
    "vLLM's KV cache": Program(r"vllm_offload|kv_offload", less="lower cpu_bytes_to_use"),
    "vLLM": Program(
        r"shm_broadcast|ShmRingBuffer|Insufficient space in /dev/shm|psm_\w+ .*VLLM::",
        less="lower VLLM_MQ_MAX_CHUNK_BYTES_MB, or cpu_bytes_to_use if the KV cache is offloaded",
        # Not `without`: its locks still need a /dev/shm.
        by_cause=dict.fromkeys(["shm-too-small", "shm-removed"], _VLLM_PLUGIN),
    ),
    "SharedMemory": Program(
        r"psm_[0-9a-f]{8}|resource_tracker|multiprocessing/shared_memory",
        by_cause={
            "shm-removed": "pass track=False (Python 3.13+) to SharedMemory in the processes that "
            "do not own the segment, or call resource_tracker.unregister there",
            "shm-leaked": "call unlink() on each SharedMemory in the process that owns it, and at "
            "start-up on any that a killed run left",
        },
    ),
    "Triton": Program(
        r"triton_python_backend|shared memory (key|pool size)",
        less="load fewer Python model instances, or lower the size that each starts with: "
        "--backend-config=python,shm-default-byte-size=1048576",
    ),
    "Ray": Program(
        r"object.store|plasma",
        less="pass ray.init a smaller object_store_memory, of at least 75 MiB",
        by_cause={"shm-too-small": "set RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE=1 to use a disk"},
    ),
    "TensorPipe": Program(r"tensorpipe", 'pass _transports=["uv"] to TensorPipeRpcBackendOptions'),
    # These two still need /dev/shm for their semaphores.
    "pandarallel": Program(r"pandarallel", less="pass use_memory_fs=False to initialize()"),
    "joblib": Program(r"joblib|loky/", less="set JOBLIB_TEMP_FOLDER to a directory on a disk"),
    "PostgreSQL": Program(
        r"postgres|could not (resize|open) shared memory segment",
        "set dynamic_shared_memory_type = sysv (or mmap), and restart PostgreSQL",
        "lower work_mem and maintenance_work_mem, or set max_parallel_workers_per_gather and "
        "max_parallel_maintenance_workers to 0",
    ),
    "Oracle": Program(
        r"MEMORY_TARGET", "use SGA_TARGET and PGA_AGGREGATE_TARGET, not MEMORY_TARGET"
    ),
    "Chromium": Program(
        r"chrom(e|ium)|page crash|(tab|target) ?crashed|shared_memory_\w+\.cc|DevToolsActivePort"
        r"|ERR_INSUFFICIENT_RESOURCES|FATAL:memory\w*\.cc",
        "start Chromium with --disable-dev-shm-usage",
    ),
    "UCX": Program(
        r"\bucx\b|uct_mm_|ucx_shm",
        "set UCX_TLS=^posix",
        by_cause={"ptrace-denied": "set UCX_TLS=^cma"},
    ),
    "Open MPI": Program(
        r"open ?mpi|vader|sm_segment|mca_btl|Read -1, expected|shared-memory backing",
        "set OMPI_MCA_btl_sm_backing_directory=/tmp (btl_vader before Open MPI 5)",
        by_cause={
            "ptrace-denied": "set OMPI_MCA_btl_vader_single_copy_mechanism=none (Open MPI 4) or "
            "OMPI_MCA_smsc=^cma (Open MPI 5)",
        },
    ),
    "MPICH": Program(
        r"MPID[IU]_|mpich|Intel_MPI|libmpi\.so\.12",
        "set MPIR_CVAR_NOLOCAL=1 (for Intel MPI, I_MPI_FABRICS=ofi), which is slower",
    ),
    "Fast DDS": Program(
        r"RTPS_|fast(rtps|dds)",
        _FAST_DDS_OFF,
        by_cause=dict.fromkeys(["shm-not-shared", "shm-leaked"], _FAST_DDS_OFF),
    ),
    "Aeron": Program(r"aeron|agrona", "set aeron.dir to a directory on a disk"),
}


def program_in(*texts: str) -> str | None:
    """Return the program that the first of these texts shows, or else the second, and so on."""
    found = (
        name
        for text in texts
        for name, program in PROGRAMS.items()
        if re.search(program.words, text, re.IGNORECASE)
    )
    return next(found, None)


def ways_out(name: str | None, cause: str) -> list[str]:
    """Return what the program itself can do about a cause, best first."""
    program = PROGRAMS.get(name or "", Program(""))
    ways = {
        "shm-too-small": [program.without, program.less],
        "shm-unavailable": [program.without],
        "shm-memory-limit": [program.less],
        "oom-kill": [program.less],
    }
    return [way for way in (*ways.get(cause, ()), program.by_cause.get(cause)) if way]
