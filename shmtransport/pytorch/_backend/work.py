"""The handle of a call, as torch expects it."""

import concurrent.futures
import datetime
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed

from shmtransport.pytorch._backend.errors import for_torch

_NOTHING = concurrent.futures.Future[None]()
_NOTHING.set_result(None)


class Work(torch.distributed.Work):
    """`callbacks` runs what `then` is given."""

    def __init__(
        self,
        outcome: concurrent.futures.Future[Any],
        outputs: list[torch.Tensor],
        callbacks: concurrent.futures.Executor,
    ) -> None:
        super().__init__()
        self._outcome = outcome
        self._outputs = outputs
        self._callbacks = callbacks
        self._future: Any = None

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None  # to torch, zero is no limit
        try:
            self._outcome.exception(seconds)
        except TimeoutError:
            raise for_torch(TimeoutError(f"the call is still running after {timeout}")) from None
        self._outcome.result()
        if self._future:
            self._future.wait()
        return True

    def is_completed(self) -> bool:
        return self._outcome.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._outcome.exception() if self._outcome.done() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        if self._future is None:
            self._future = _torch_future(self._outcome, self._outputs, self._callbacks)
        return self._future


class Finished(Work):
    """Of a call that ended before it returned."""

    def __init__(self, outputs: list[torch.Tensor], callbacks: concurrent.futures.Executor) -> None:
        super().__init__(_NOTHING, outputs, callbacks)

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return True


class Receipt(Work):
    """Of a receive. As with Gloo, the group's timeout counts only from `wait`."""

    def __init__(
        self,
        outcome: concurrent.futures.Future[int],
        outputs: list[torch.Tensor],
        callbacks: concurrent.futures.Executor,
        timeout: float | None,
        give_up: Callable[[], object],
    ) -> None:
        super().__init__(outcome, outputs, callbacks)
        self._timeout = timeout
        self._give_up = give_up

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if not timeout:
            try:
                self._outcome.exception(self._timeout)
            except TimeoutError:
                self._give_up()
            except BaseException:  # Ctrl-C; or this would take the next receive's message
                self._give_up()
                raise
        return super().wait(timeout)

    def source_rank(self) -> int:
        self.wait()
        return int(self._outcome.result())

    _source_rank = source_rank


def _torch_future(
    outcome: concurrent.futures.Future[Any],
    outputs: list[torch.Tensor],
    callbacks: concurrent.futures.Executor,
) -> Any:
    def value(_: object) -> list[torch.Tensor]:
        outcome.result()
        return outputs

    def release(_: object) -> None:
        # Not on the worker: DDP's hooks make further calls from a callback, and wait for them.
        try:
            callbacks.submit(trigger.set_result, None)
        except RuntimeError:  # the group or the interpreter is ending
            trigger.set_result(None)

    # C++ takes the error of `set_exception` for a value, but not that of a callback.
    trigger: Any = torch.futures.Future()
    future = trigger.then(value)
    if outcome.done():
        trigger.set_result(None)
    else:
        outcome.add_done_callback(release)
    return future
