"""Builds PyTorch's test class for backends, to run on "shm" over the cell's transport."""

import collections
import gc
import importlib
import os
import re
from typing import Any

from torch.testing._internal import common_distributed

from shmharness.container.control.run_pytest import own_job
from shmharness.container.suites.pytorch import traffic
from shmharness.container.suites.pytorch.distributed import SKIP_PREFIX
from shmharness.container.suites.pytorch.ranks import ForkedRanks
from shmtransport.pytorch.backend import ProcessGroup

# PyTorch skips these except on backends that it names, but ours has all that they need.
_RESERVED_FOR_OTHERS = re.compile(
    "Only MPI supports|GLOO Batch Send Recv CPU|get_future is only supported"
    "|Only Nccl & Gloo backend support|Only Gloo backend supports sparse"
    "|Test requires backend shm to be one of .*gloo"
)
_STILL_SKIPPED = re.compile(
    "monitored_barrier"  # they match the wording of Gloo's errors
    "|accumulate_gradients_no_sync"  # they make a model only for the backends that they name
    "|test_broadcast_object_list"  # PyTorch has turned it off for all backends
)
_NEEDS_FOUR = re.compile("Test requires (an exact )?world size of 4")

_job, _directory = own_job()
_world_sizes: dict[str, int] = {}  # of the tests that need more than three ranks
_groups: list[ProcessGroup] = []  # every group that this process has created


def _import_suite() -> Any:
    """Configure and import PyTorch's suite, whose decorators read the settings on import."""
    os.environ.update(BACKEND="shm", WORLD_SIZE="3")
    if _job.cell.transports:
        os.environ["SHMTRANSPORT_TRANSPORTS"] = ",".join(_job.cell.transports)
    for feature in ("plugin", "subgroup", "ddp"):
        common_distributed.DistTestCases.backend_feature[feature].add("shm")
    return importlib.import_module("torch.testing._internal.distributed.distributed_test")


def _review_skips(tests: type) -> None:
    """Enable the skipped tests that the backend can run, and note the ranks that they need."""
    for name, test in vars(tests).items():
        if name.startswith("test") and _is_for_eight_ranks(test):
            _world_sizes[name] = 8
            if "world size" in getattr(test, "_skipped_reason", ""):  # decided at import, for 3
                del test._skipped_reason
        if getattr(test, "__unittest_skip__", False):
            reason = test.__unittest_skip_why__
            if _NEEDS_FOUR.match(reason):
                _world_sizes[name] = 4
            can_run = _RESERVED_FOR_OTHERS.match(reason) or _NEEDS_FOUR.match(reason)
            if can_run and (gpus := getattr(test, "_min_gpus_required", 0)):
                can_run, reason = None, f"Need at least {gpus} accelerator devices"
            test.__unittest_skip__ = not can_run or bool(_STILL_SKIPPED.search(name))
            test.__unittest_skip_why__ = SKIP_PREFIX + reason


def _is_for_eight_ranks(test: Any) -> bool:
    if not hasattr(test, "__wrapped__"):
        return False
    is_guard = test.__code__.co_qualname.startswith("skip_if_small_worldsize.")
    return is_guard or _is_for_eight_ranks(test.__wrapped__)


def _keep_every_group() -> None:
    """Patch ProcessGroup to remember its instances, so that their traffic can be counted."""
    start = ProcessGroup.__init__

    def start_and_keep(group: ProcessGroup, *arguments: Any) -> None:
        start(group, *arguments)
        _groups.append(group)

    ProcessGroup.__init__ = start_and_keep  # type: ignore[method-assign, assignment]


def _bytes_by_transport() -> dict[str, int]:
    """Return the bytes sent on each connected transport. An unused one has 0."""
    sent = collections.Counter[str]()
    for group in _groups:
        names = {route.transport for route in group.selection} - {"local"}
        shared = min((name for name in names if name.startswith("shm")), default="shared memory")
        socket = min(names & {"uds", "tcp"}, default="a socket")
        stats = group.stats
        counts = {shared: stats.shared_bytes, socket: stats.socket_bytes, "gloo": stats.gloo_bytes}
        sent.update(dict.fromkeys(names, 0) | {name: n for name, n in counts.items() if n})
    return sent


_suite = _import_suite()
_Processes: Any = _suite.TestDistBackend
_Tests: Any = _suite.DistributedTest._DistTestBase


class TestBackend(ForkedRanks, _Processes, _Tests):  # type: ignore[misc]
    """PyTorch's tests, with forked ranks that record their traffic."""

    def setUp(self) -> None:
        """Start as many ranks as this test needs."""
        os.environ["WORLD_SIZE"] = str(_world_sizes.get(self._testMethodName, 3))
        super().setUp()
        self._spawn_processes()

    def run_test(self, name: str, parent_pipe: Any) -> None:
        """Run the test in one rank, and record that rank's traffic."""
        try:
            super().run_test(name, parent_pipe)
        finally:
            traffic.record(_directory, traffic.Traffic(name, False, _bytes_by_transport()))

    def _check_return_codes(self, *arguments: Any) -> None:
        """Also fail on a crash or a hang in any rank but the first, which PyTorch misses."""
        codes = [process.exitcode for process in self.processes]
        if self.TEST_ERROR_EXIT_CODE not in codes:
            assert len(set(codes)) == 1, f"the exit codes are {codes}"
        super()._check_return_codes(*arguments)


_review_skips(_Tests)
_keep_every_group()
gc.freeze()  # otherwise a garbage collection in each fork would copy all of torch's pages
