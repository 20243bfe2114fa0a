"""Decides which thread runs a collective, and handles Ctrl-C and the call's own timeout.

Collectives run in the order in which they were called. A synchronous one runs on the caller's
thread if nothing is queued. So does an asynchronous sum that every rank has reached, unless another
CPU could run it sooner. Any other is queued for the group's worker thread.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.autograd import profiler

from shmtransport._group.collectives.base import ALL_RANKS
from shmtransport._group.collectives.shm import Workspace
from shmtransport._group.group import Group
from shmtransport._native import ITEM_BYTES, complete
from shmtransport._options import Deadline
from shmtransport._os.tasks import Task
from shmtransport.pytorch._backend import arguments, errors
from shmtransport.pytorch._backend.work import CompletedWork, GroupContext, Work

# Handing a call to the worker, and its result back, costs about this much time or copying.
_HAND_OVER_SECONDS, _HAND_OVER_BYTES = 0.0005, 1 << 20
_MAX_WAIT_SECONDS = 0.005


class Scheduler:
    """Runs the collectives of one process group. `opts` is always torch's options for the call."""

    def __init__(self, group: Group, context: GroupContext) -> None:
        self._group, self._context = group, context
        self._state, self._collectives = group._state, group._collectives
        self._worker = self._state.worker

    def is_direct(self, opts: Any) -> bool:
        """Return whether a call is synchronous, and `is_next`."""
        return not getattr(opts, "asyncOp", True) and self.is_next(opts)

    def is_next(self, opts: Any) -> bool:
        """Return whether a call is first in line, unobserved, and has no timeout."""
        return (
            not self._worker.jobs
            and opts.timeout.days < 0
            and not (profiler._is_profiler_enabled or _len_torch_dispatch_stack())
        )

    def start_sum(
        self, results: list[Tensor], buffer: memoryview, dtype: str, queue: Callable[[], Work]
    ) -> Work:
        """Make an asynchronous sum on the caller's thread, or else return `queue()`.

        It must not wait for a rank that is late, which may be waiting for this one's next call.
        """
        workspace, hand_overs = self._collectives, max(len(buffer) / _HAND_OVER_BYTES, 1)
        if not isinstance(workspace, Workspace) or (hand_overs > 1 and workspace.cpus >= 2):
            return queue()
        if dtype not in ITEM_BYTES:  # the others would count on a call that is then refused
            return queue()
        seconds, turn = min(_HAND_OVER_SECONDS * hand_overs, _MAX_WAIT_SECONDS), self._worker.turn
        try:  # without the turn, another thread's call would find the workspace busy
            if not (turn.acquire(blocking=False) and workspace.await_callers(seconds)):
                return queue()
            try:
                workspace.reduce(buffer, "sum", dtype, ALL_RANKS)
            except errors.GROUP_ERRORS as error:  # the handle reports it
                (task := Task[None]()).fail(copy.copy(error))
                return Work(results, self._context, task)
            return CompletedWork(results, self._context)
        except errors.GROUP_ERRORS:
            raise
        except BaseException:  # the other ranks have been told of this call, and would wait for it
            complete(workspace.abandon)
            raise
        finally:
            try:  # noqa: SIM105 - Ctrl-C could land in `suppress`, before the release
                turn.release()
            except RuntimeError:  # another thread has it
                pass

    def start(self, opts: Any, job: Callable[[], None], results: list[Tensor]) -> Work:
        """Run or queue a job, and return its handle. A synchronous job has finished by then."""
        if timeout := arguments.timeout_of(opts):
            job = functools.partial(self._run_with_timeout, timeout, job)
        if not (self._worker.jobs or getattr(opts, "asyncOp", True)):
            return self.run_inline(CompletedWork(results, self._context), job)
        job = functools.partial(self._group._run, job)
        return self._queue(results, job, waits=not getattr(opts, "asyncOp", True))

    def run_inline(self, work: Work, call: Callable[..., None], *operands: Any) -> Work:
        """Make the call on this thread, and return `work`. Ctrl-C fails the group on all ranks."""
        try:
            with self._worker.turn:
                call(*operands)
        except errors.GROUP_ERRORS as error:
            raise errors.as_backend_error(error, self._context.global_ranks) from None
        except (TypeError, ValueError):
            raise
        except BaseException:  # as in `Group._run`, but this also covers the release of the lock
            complete(self._collectives.abandon)
            raise
        return work

    def set_timeout(self, seconds: float) -> None:
        """Set the group's timeout. Calls that are already queued keep the earlier one."""
        self._worker.await_idle(Deadline(None))
        with self._worker.turn:
            self._group.timeout = seconds

    def _queue(self, results: list[Tensor], job: Callable[[], None], *, waits: bool) -> Work:
        """Queue a job. Ctrl-C withdraws it if it has not begun, and otherwise fails the group."""
        pending = [job]  # whichever thread removes it decides whether the job runs

        def begin() -> None:
            pending.pop()()  # once withdrawn, this fails a task that nobody waits for

        try:
            task = self._context.call(self._worker.submit, begin)
            if not waits:
                return Work(results, self._context, task)
            task.wait(Deadline(None))
            if not task.error:
                return CompletedWork(results, self._context)
        except BaseException:
            try:
                del pending[0]
            except IndexError:
                complete(self._collectives.abandon)
            raise
        return self._context.call(task.result)  # type: ignore[return-value]  # it raises

    def _run_with_timeout(self, timeout: float, job: Callable[[], None]) -> None:
        self._state.set_collective_timeout(timeout)
        try:
            job()
        finally:
            self._state.set_collective_timeout(self._state.timeout)
