"""Builds PyTorch's RPC test classes, so that every RPC agent uses the cell's transport."""

import collections
import fcntl
import gc
import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import pytest
from torch import distributed
from torch._C._distributed_rpc import _is_current_rpc_agent_set
from torch.distributed import rpc
from torch.testing._internal import common_distributed
from torch.testing._internal.distributed import rpc_utils
from torch.testing._internal.distributed.rpc import tensorpipe_rpc_agent_test_fixture as stock

from shmharness.container.control.run_pytest import own_job
from shmharness.container.suites.pytorch import traffic
from shmharness.container.suites.pytorch.known_flaky import CRASHED, FLAKY, RUN_ALONE
from shmharness.container.suites.pytorch.ranks import ForkedRanks
from shmtransport.pytorch import rpc as adapter

_FLAKY_SECONDS = 30

_job, _directory = own_job()
_cell = _job.cell
_start_agent: Any = rpc._init_rpc_backend


def _options_like(given: rpc.TensorPipeRpcBackendOptions) -> rpc.TensorPipeRpcBackendOptions:
    kept = {
        name: getattr(given, name) for name in ("init_method", "num_worker_threads", "rpc_timeout")
    }
    if _cell.stock_transport:
        return rpc.TensorPipeRpcBackendOptions(
            _transports=[_cell.stock_transport], _channels=[_cell.channel], **kept
        )
    return adapter.backend_options(_cell.transports, **kept)


class _Agents:
    """Starts the RPC agents of one test process, and records their traffic.

    It replaces `_init_rpc_backend`, because some tests ignore the fixture's options.
    """

    def __init__(self, test: str) -> None:
        self._test = test
        self._world_size: int | None = None  # while there is an agent to count

    def start(self, *arguments: Any, **keywords: Any) -> None:
        """Start an agent as PyTorch would, but on the cell's transport."""
        given = inspect.signature(_start_agent).bind(*arguments, **keywords).arguments
        options = given["rpc_backend_options"]
        if isinstance(options, rpc.TensorPipeRpcBackendOptions):
            given["rpc_backend_options"] = _options_like(options)
        if not _is_current_rpc_agent_set():
            self.count()
        _start_agent(**given)
        if given["backend"].name == "TENSORPIPE":  # one test registers a stub backend
            self._world_size = given["world_size"] or 0

    def count(self) -> None:
        """Record the traffic of the last agent, unless that has been done."""
        if self._world_size is not None:
            sent = collections.Counter[str]()
            for connection in adapter.connections():
                sent[connection.transport] += connection.bytes_sent
            traffic.record(_directory, traffic.Traffic(self._test, self._world_size != 1, sent))
        self._world_size = None


def _keeping_groups_alive(destroy: Callable[..., None]) -> Callable[..., None]:
    """Wrap `destroy_process_group` so that Gloo's groups live until the process exits.

    When DDP drops the last reference to one, it waits for Gloo's threads while it holds the GIL,
    which sometimes deadlocks.
    """
    kept: list[object] = []

    def destroy_but_keep(*arguments: Any) -> None:
        kept.extend(distributed.distributed_c10d._world.pg_map)
        destroy(*arguments)

    return destroy_but_keep


def _make_new_group_wait_for_init() -> None:
    """Some tests send an RPC that calls `new_group` to a rank that is still forming its world."""
    init, new_group = distributed.init_process_group, distributed.new_group
    initialising = threading.RLock()

    def init_under_lock(*arguments: Any, **keywords: Any) -> None:
        with initialising:
            init(*arguments, **keywords)

    def new_group_after_init(*arguments: Any, **keywords: Any) -> Any:
        with initialising:
            pass
        return new_group(*arguments, **keywords)

    distributed.init_process_group, distributed.new_group = init_under_lock, new_group_after_init


class _Fixture(ForkedRanks, stock.TensorPipeRpcAgentTestFixture):
    def run_test(self: Any, name: str, parent_pipe: Any) -> None:
        agents = _Agents(f"{type(self).__name__}.{name}")
        rpc._init_rpc_backend = agents.start
        try:
            super().run_test(name, parent_pipe)
        finally:
            agents.count()

    def _check_return_codes(self: Any, *arguments: Any) -> None:
        """Also fail on a crash in any rank but the first, which PyTorch misses."""
        codes = [process.exitcode or 0 for process in self.processes]
        crashes = [code for code in codes if code < 0 and code != -signal.SIGTERM]
        assert not crashes, f"{CRASHED}; the exit codes are {codes}"
        rpc_utils.SpawnHelper._check_return_codes(self, *arguments)
        assert min(codes) >= 0, f"a process hung, and was ended; the exit codes are {codes}"


@pytest.fixture(autouse=True)
def _isolate_if_needed(request: pytest.FixtureRequest) -> Iterator[None]:
    """Run the tests in RUN_ALONE with no other test running.

    `running` is a readers-writer lock. The turnstile holds new tests back while one of those waits.
    """
    with (
        (_directory / "scratch/turnstile.lock").open("a") as turnstile,
        (_directory / "scratch/running.lock").open("a") as running,
    ):
        fcntl.flock(turnstile, fcntl.LOCK_EX)
        fcntl.flock(running, fcntl.LOCK_EX if request.node.name in RUN_ALONE else fcntl.LOCK_SH)
        fcntl.flock(turnstile, fcntl.LOCK_UN)
        yield
        fcntl.flock(running, fcntl.LOCK_UN)  # a forked process may still have the descriptor


_options_like(rpc.TensorPipeRpcBackendOptions())  # loads the plugin once, and not in every fork
distributed.destroy_process_group = _keeping_groups_alive(distributed.destroy_process_group)
_make_new_group_wait_for_init()
common_distributed.TIMEOUT_OVERRIDE.update(dict.fromkeys(FLAKY, _FLAKY_SECONDS))
_suites = [*rpc_utils.GENERIC_TESTS, *rpc_utils.TENSORPIPE_TESTS]
globals().update(rpc_utils.generate_tests("", _Fixture, _suites, __name__))
gc.freeze()  # otherwise a garbage collection in each fork would copy all of torch's pages
