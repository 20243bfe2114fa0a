"""Detects what cells can use. Run it as a program, in an image, to get the answer as JSON."""

import dataclasses
import importlib.util
import json
import os
import platform
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import shmtransport
from shmharness.diagnose.doctor import procfs
from shmharness.model.commit import UNKNOWN, find_commit
from shmharness.model.observe import observe

PROGRAMS = ("strace", "c++")
_TORCH_EXTRA = ("torch", "expecttest", "numpy")


@dataclass(frozen=True)
class Capabilities:
    """What the machine and the Python installation that run the cells provide."""

    python: str  # the version
    ipc_namespace: str  # of the host
    shm_device: int | None  # of the host's /dev/shm
    cpus: list[int]
    programs: list[str]  # those of PROGRAMS that cells can run
    has_torch_extra: bool
    has_built_rpc_plugin: bool
    core_pattern: str  # where the kernel writes core files
    kernel: str = UNKNOWN
    commit: str = UNKNOWN  # of the library
    prefix: str = ""  # of the Python environment


def detect(search_path: str | None = None) -> Capabilities:
    """Return the capabilities of this process, which has to be in the host's ipc namespace.

    Programs are looked for in `search_path`, which defaults to PATH.
    """
    facts = observe()
    return Capabilities(
        python=platform.python_version(),
        ipc_namespace=facts.ipc_namespace,
        shm_device=None if facts.is_gvisor else facts.shm_device,  # gVisor invents the numbers
        cpus=sorted(os.sched_getaffinity(0)),
        programs=[name for name in PROGRAMS if shutil.which(name, path=search_path)],
        core_pattern=procfs.read(Path("/proc/sys/kernel/core_pattern")).strip(),
        has_torch_extra=all(map(importlib.util.find_spec, _TORCH_EXTRA)),
        has_built_rpc_plugin=any(Path(shmtransport.__path__[0]).glob("pytorch/**/rpc-*.so")),
        kernel="gVisor" if facts.is_gvisor else f"{platform.release()} {platform.machine()}",
        commit=find_commit(Path(shmtransport.__path__[0])),
        prefix=sys.prefix,
    )


if __name__ == "__main__":
    print(json.dumps(dataclasses.asdict(detect())))
