"""The handles that calls return, which implement torch's `Work`."""

import concurrent.futures
import datetime
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed

from shmtransport._group.send_recv import Receive
from shmtransport._options import Deadline
from shmtransport._os.tasks import Task
from shmtransport.pytorch._backend.errors import GROUP_ERRORS, as_backend_error
from shmtransport.pytorch._dynamo import never_compiled

T = TypeVar("T")

# Only TorchScript lets Python make a pending future whose C++ type is a list of tensors.
# torch 2.16 has `_fork` but no `fork`.
_TYPED_FUTURE_SCRIPT = """
def await_outputs(done: Future[Any], outputs: List[Tensor]):
    torch.wait(done)
    return outputs

def typed_future(done: Future[Any], outputs: List[Tensor]):
    return torch.jit._fork(await_outputs, done, outputs)
"""

_DONE = Task[object]()
_DONE.run(object)


class GroupContext(NamedTuple):
    """What the calls and handles of one process group share."""

    callbacks: concurrent.futures.Executor  # runs what `then` is given
    global_ranks: list[int]

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function, and raise the group's errors as `DistBackendError`s."""
        try:
            return function(*arguments)
        except GROUP_ERRORS as error:
            raise as_backend_error(error, self.global_ranks) from None


@never_compiled
class Work(torch.distributed.Work):
    """The handle of a call that runs in the background."""

    _future: Any = None

    def __init__(
        self, outputs: list[torch.Tensor], context: GroupContext, task: Task[Any] = _DONE
    ) -> None:
        super().__init__()
        self._outputs = outputs
        self._context = context
        self._task = task

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """Wait for the call, and raise its error. A timeout or Ctrl-C leaves it running."""
        seconds = timeout.total_seconds() if timeout else None  # to torch, zero is no limit
        if not self._task.wait(Deadline(seconds)):
            raise as_backend_error(TimeoutError(f"the call is still running after {timeout}"))
        self._context.call(self._task.result)
        if self._future:
            self._future.wait()
        return True

    def is_completed(self) -> bool:
        """Return whether the call has ended, with or without an error."""
        return self._task.done

    def is_success(self) -> bool:
        """Return whether the call has not failed so far."""
        return self._task.error is None

    def exception(self) -> BaseException | None:
        """Return the call's error, if it has failed."""
        error = self._task.error
        return (
            as_backend_error(error, self._context.global_ranks)
            if isinstance(error, GROUP_ERRORS)
            else error
        )

    def result(self) -> list[torch.Tensor]:
        """Wait for the call, and return its output tensors."""
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        """Return a torch future of the output tensors."""
        if self._future is None:
            self._future = _torch_future(self._task, self._outputs, self._context)
        if self._outputs and self._outputs[0].dtype is torch.float16:
            # DDP's built-in FP16_COMPRESS hook asserts the future's C++ type. Python's callers keep
            # the plain future, because their callbacks may wait, and would block torch's threads.
            caller = sys._getframe().f_back
            if not (caller and "get_future" in caller.f_code.co_names):
                return _script().typed_future(self._future, self._outputs)
        return self._future

    def get_future_result(self) -> Any:
        """Return a future of torch's `WorkResult`: 0 for success, 1 for a timeout, or else 2."""
        task = self._task
        return self.get_future().then(
            lambda _: 0 if not task.error else 1 if isinstance(task.error, TimeoutError) else 2
        )


@never_compiled
class CompletedWork(Work):
    """The handle of a call that finished before it returned."""

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """Return at once."""
        return True


@never_compiled
class DeferredWork(Work):
    """The handle for `dist.send` and `dist.recv`, which only wait on it.

    The call is made inside that wait, so Ctrl-C leaves nothing in flight.
    """

    def __init__(self, call: Callable[[], Any], context: GroupContext) -> None:
        super().__init__([], context)
        self._call = call

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """Make the call, under the group's timeout."""
        try:
            self._sender: int = self._call()
        except GROUP_ERRORS as error:
            raise as_backend_error(error, self._context.global_ranks) from None
        return True

    def _source_rank(self) -> int:
        return self._sender


@never_compiled
class RecvWork(Work):
    """The handle of a posted receive. As with Gloo, the group's timeout starts at `wait`."""

    def __init__(
        self,
        outputs: list[torch.Tensor],
        context: GroupContext,
        receive: Receive,
        timeout: float | None,
    ) -> None:
        super().__init__(outputs, context, Task[int]())
        self._timeout = timeout
        self._timeout_error = receive.timeout_error
        self._cancel = receive.post(self._task)

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """Wait for the message. The group's timeout cancels the receive, but `timeout` does not."""
        if self._cancel and not timeout:
            try:
                if not self._task.wait(Deadline(self._timeout)) and self._cancel():
                    self._task.fail(self._timeout_error())
            except BaseException:
                # If the caller drops this handle, it must not take the next receive's message.
                weakref.finalize(self, self._cancel)
                raise
        return super().wait(timeout)

    def source_rank(self) -> int:
        """Wait for the message, and return the rank that sent it."""
        self.wait()
        return int(self._task.result())

    _source_rank = source_rank


@functools.cache
def _script() -> Any:
    return torch._C.CompilationUnit(_TYPED_FUTURE_SCRIPT)


def _torch_future(task: Task[Any], outputs: list[torch.Tensor], context: GroupContext) -> Any:
    def value(_: object) -> list[torch.Tensor]:
        context.call(task.result)
        return outputs

    def release() -> None:
        # Not on the worker: DDP's hooks make further calls from a callback, and wait for them.
        try:
            context.callbacks.submit(trigger.set_result, None)
        except RuntimeError:  # the group or the interpreter is ending
            trigger.set_result(None)

    if task.done and not task.error:
        finished: Any = torch._C.Future([])
        finished.set_result(outputs)
        return finished
    # C++ would treat an error from `set_exception` as a value. It recognises one that a callback
    # raises, so the future that we return is that of a callback.
    trigger: Any = torch.futures.Future()
    future = trigger.then(value)
    if task.done:
        trigger.set_result(None)
    else:
        task.when_done(release)
    return future
