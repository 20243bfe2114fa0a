"""Serves torch's profiler and its fake tensors, which reach a C++ backend through the dispatcher.

A Python process group bypasses the dispatcher, so it has to look for them itself.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _get_dispatch_mode, _len_torch_dispatch_stack, _TorchDispatchModeKey
from torch._C._autograd import _record_function_with_args_enter, _record_function_with_args_exit
from torch._subclasses import FakeTensor
from torch.autograd import profiler

from shmtransport.pytorch._backend.work import Work

T = TypeVar("T")


def is_simulated(tensors: list[Tensor]) -> bool:
    """Return whether a call is on fake or meta tensors, and so must not communicate."""
    has_no_data = all(each.is_meta or isinstance(each, FakeTensor) for each in tensors)
    if _len_torch_dispatch_stack():
        tracer = _TorchDispatchModeKey.PROXY
        exporter = torch._ops._get_dispatch_mode_pre_dispatch(tracer)  # type: ignore[no-untyped-call]
        if exporter or _get_dispatch_mode(tracer):
            raise NotImplementedError(  # the graph would silently lack the call
                "the shm backend cannot trace this call into a graph; use a functional collective"
            )
        if _get_dispatch_mode(_TorchDispatchModeKey.FAKE):
            if not has_no_data:
                raise NotImplementedError("the shm backend takes no real tensors in FakeTensorMode")
            return True
    return has_no_data and bool(tensors)


def record(name: str, inputs: list[Tensor], call: Callable[[], T]) -> T:
    """Make a call as an event of the profiler. If it returns a handle, the event ends with that."""
    if not profiler._is_profiler_enabled:
        return call()
    event: Any = _record_function_with_args_enter(f"shm:{name}", *inputs)
    result = None
    try:
        return (result := call())
    finally:
        if isinstance(result, Work) and not result.is_completed():
            # `wait` waits for this future too, so the event has ended when that returns.
            end_with = torch.ops.profiler._call_end_callbacks_on_jit_fut
            result._future = end_with(event, result.get_future())
        else:
            _record_function_with_args_exit(event)
