"""A cell: one test of a matrix, together with the containers that it runs in."""

import dataclasses
import os
import sys
import zlib
from dataclasses import dataclass, field
from typing import Any, Literal

from shmharness.model.adapters import OURS

Transport = Literal["shm-memfd", "shm-posix", "uds", "tcp"]
StockTransport = Literal["tensorpipe-shm", "tensorpipe-uv"]
Channel = Literal["basic", "cma", "mpt_uv"]
Suite = Literal["conformance", "model", "rpc", "distributed"]
Workload = Literal["pipe", "queue", "store", "collectives"]
Share = Literal["ipc+tcp", "tcp", "network", "folder", "pod"]

# The roles of containers. The peer runs the other end of a pipe, and the donor owns the ipc
# namespace when `ipc = "container"`.
MAIN, PEER, DONOR = "main", "peer", "donor"
# These run beside a user's command; `shmharness.container.monitor` describes them.
WATCHER, PROBE, KILLER = "watcher", "probe", "killer"
HELPER = "helper"  # in a pod, it holds the cell's files, and is both watcher and killer

DEFAULT_SHM_SIZE = 64 << 20  # Docker's


@dataclass(frozen=True)
class Conditions:
    """The settings of a cell's containers. Each field is the matrix key of the same name."""

    shm_size: int | None = None
    ipc: Literal["private", "shareable", "host", "none", "container"] = "private"
    donor_shm_size: int | None = None
    shm: Literal["normal", "full", "read-only"] = "normal"
    memfd: Literal["allowed", "denied"] = "allowed"
    user: str | None = None
    read_only: bool = False
    drop_capabilities: bool = False
    memory: int | None = None
    cpus: float | None = None
    one_cpu: bool = False
    share: Share | None = None  # what a second container shares; None for one container
    network: str | None = None  # an existing Docker network that a command joins
    docker: dict[str, Any] = field(default_factory=dict)  # options passed on to the docker SDK
    pod_memory: int | None = None

    @property
    def containers(self) -> tuple[str, ...]:
        """The roles of the containers that run an end of a pipe. The listener is in the first."""
        return (MAIN, PEER) if self.share else (MAIN,)

    @property
    def has_separate_networks(self) -> bool:
        """Whether two containers reach each other by TCP, from different network namespaces."""
        return self.share in ("ipc+tcp", "tcp")

    @property
    def shares_ipc(self) -> bool:
        """Whether two containers have the same ipc namespace and /dev/shm."""
        return self.share in ("ipc+tcp", "pod")

    @property
    def memory_limit(self) -> int | None:
        """The limit that each container sees: its own, or else the pod's."""
        return self.memory or self.pod_memory

    @property
    def given_variables(self) -> dict[str, str]:
        """The environment variables that `docker.environment` or `-e NAME=VALUE` sets."""
        return dict(self.docker.get("environment", {}))

    @property
    def mounts_own_shm(self) -> bool:
        """Whether a mount in the pass-through options covers /dev/shm."""
        targets = [*self.docker.get("tmpfs", ())]
        targets += [str(volume).split(":")[1] for volume in self.docker.get("volumes", ())]
        targets += [mount["Target"] for mount in self.docker.get("mounts", ())]
        return any(os.path.normpath(each).lstrip("/") in ("dev/shm", "dev") for each in targets)

    @property
    def asked_shm_size(self) -> int | None:
        """The requested size of /dev/shm, which is the donor's if there is a donor."""
        return self.donor_shm_size if self.ipc == "container" else self.shm_size

    @property
    def real_shm_size(self) -> int | None:
        """The size that Docker gives /dev/shm, or None if it creates none for this cell."""
        if self.ipc in ("host", "none") or self.mounts_own_shm:
            return None
        return self.asked_shm_size or DEFAULT_SHM_SIZE

    @property
    def pod_shm_size(self) -> int | None:
        """Like `real_shm_size`, on Kubernetes. It caps a volume at the pod's memory limit."""
        limit = self.pod_memory or (self.memory or 0) * len(self.containers)
        return min(self.shm_size, limit) if self.shm_size and limit else self.real_shm_size

    def ignored_settings(self) -> list[str]:
        """Return a message for each setting that Docker would accept and silently ignore."""
        ignored = []
        if self.shm_size is not None:
            if self.mounts_own_shm:
                ignored.append("Docker ignores shm_size when /dev/shm is mounted separately")
            elif self.ipc in ("host", "none", "container"):
                fix = "; set donor_shm_size" if self.ipc == "container" else ""
                ignored.append(f'Docker ignores shm_size with ipc = "{self.ipc}"{fix}')
            elif self.shm_size == 0:
                ignored.append("Docker takes shm_size = 0 for 64m, not for no space or no limit")
        if self.donor_shm_size is not None and self.ipc != "container":
            ignored.append('donor_shm_size has no effect without ipc = "container"')
        return ignored


@dataclass(frozen=True)
class Cell:
    """One test: what to run, under which conditions, and which transport it should select.

    A cell runs exactly one of three things: a command (see `runs_command`), rounds of a workload
    (see `runs_rounds`), or else its `suite`.
    """

    id: str
    conditions: Conditions
    expect: str  # a transport, "none", or for another adapter, also "any"
    transport: str = "auto"
    adapter: str = OURS  # a module's name, or the absolute path of a file
    address: Literal["unix", "tcp"] = "unix"
    timeout: float = 300.0
    fault: str | None = None  # a name in `container.faults.registry`
    workload: Workload = "pipe"  # any other runs its model, or else rounds, even without a fault
    rounds: int = 1
    suite: Suite = "conformance"
    tests: str = ""  # pytest's -k
    examples: int = 50  # for each property-based test
    channel: Channel = "basic"
    command: list[str] = field(default_factory=list)  # a user's program and its arguments
    image: str | None = None
    directory: str | None = None  # the command's working directory, on the host
    python_prefix: str | None = None  # the command's Python environment, if not the harness's
    ready: str = ""  # a shell line that succeeds once the command, a server, is ready
    drive: str = ""  # a shell line that then applies the load, and gives the verdict
    max_peak: str | None = None  # the share of /dev/shm that the command may use, as in "80%"
    pass_env: list[str] = field(default_factory=list)  # names of variables to copy from the host
    fault_at: float = 0.0  # a delay in seconds before a command's fault
    fault_after: str = ""  # output that a command's fault waits for
    expect_error: str | None = None  # a regular expression, for the output after kill-worker
    peer: str | None = None  # a name in `container.peers.registry`
    message_size: int = 1 << 20  # of the messages that `peer` sends

    @property
    def runs_command(self) -> bool:
        """Whether the cell runs a program under the monitor, instead of the harness's tests."""
        return bool(self.command or self.peer or self.image)

    @property
    def runs_server(self) -> bool:
        """Whether the command does not end by itself, and is stopped after `ready` and `drive`."""
        return bool(self.ready or self.drive)

    @property
    def signals_processes(self) -> bool:
        """Whether the cell's fault sends signals to the processes of its command."""
        return self.runs_command and self.fault in ("kill-worker", "stop", "signals", "backlog")

    @property
    def command_line(self) -> list[str]:
        """The command to run. For an image, it follows ENTRYPOINT, and is empty to run CMD."""
        if self.peer:
            return [
                sys.executable,
                "-m",
                "shmharness.container.peers",
                self.peer,
                str(self.message_size),
            ]
        return self.command

    @property
    def runs_pytorchs_tests(self) -> bool:
        """Whether the cell runs one of PyTorch's own suites."""
        return self.suite in ("rpc", "distributed")

    @property
    def runs_rounds(self) -> bool:
        """Whether the cell runs rounds of a workload, and checks their history."""
        return bool(self.fault) or (self.workload != "pipe" and self.suite != "model")

    @property
    def runs_suite(self) -> bool:
        """Whether the cell runs a pytest suite, from which `tests` can select."""
        return not (self.runs_command or self.runs_rounds)

    @property
    def stock_transport(self) -> str | None:
        """TensorPipe's name for the transport if the cell tests stock PyTorch, or else None."""
        return (self.adapter == OURS and self.transport.partition("tensorpipe-")[2]) or None

    @property
    def transports(self) -> list[str] | None:
        """The `transports` argument for the library, where None allows all of them."""
        return None if self.transport == "auto" else [self.transport]

    def variables(self) -> dict[str, str]:
        """Return the environment variables that the user gives the cell. They may be secrets."""
        passed = {name: os.environ[name] for name in self.pass_env if name in os.environ}
        return passed | self.conditions.given_variables

    def without_values(self) -> "Cell":
        """Return a copy that is safe to store, with only its variables' names, in `pass_env`."""
        docker = {key: each for key, each in self.conditions.docker.items() if key != "environment"}
        return dataclasses.replace(
            self,
            conditions=dataclasses.replace(self.conditions, docker=docker),
            pass_env=list(dict.fromkeys([*self.pass_env, *self.conditions.given_variables])),
        )

    def cpu(self, cpus: list[int]) -> int:
        """Choose the CPU for `one_cpu`. A hash of the id spreads such cells over all CPUs."""
        return cpus[zlib.crc32(self.id.encode()) % len(cpus)]
