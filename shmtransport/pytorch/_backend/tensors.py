"""Turns tensors of any layout into the plain memory that a group works on."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version as increment_version

from shmtransport._native import view
from shmtransport._tensors import is_allocated

Operand = Tensor | list[Tensor] | None

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_REAL_DTYPES = {
    dtype for dtype, name in DTYPE_NAMES.items() if not name.startswith(("complex", "q"))
}
# A complex number travels, and is added, as its two parts.
DTYPE_NAMES |= {dtype: DTYPE_NAMES[dtype.to_real()] for dtype in DTYPE_NAMES if dtype.is_complex}


def as_list(operand: Operand) -> list[Tensor]:
    """Return an operand's tensors as a list."""
    return [operand] if isinstance(operand, Tensor) else operand or []


def unwrap(operand: Operand) -> Operand:
    """Wait for any results of functional collectives, and return the tensors that they wrap."""
    if isinstance(operand, list):
        return list(map(_unwrap_one, operand))
    return None if operand is None else _unwrap_one(operand)


def _unwrap_one(tensor: Tensor) -> Tensor:
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def common_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    """Return the tensors' dtype, or raise unless one call can work on all of them."""
    dtypes = set()
    for tensor in tensors:
        _check(tensor)
        dtypes.add(tensor.dtype)
    if len(dtypes) != 1:
        raise ValueError(f"a call takes tensors of one dtype, not {sorted(map(str, dtypes))}")
    return dtypes.pop()


def _check(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        kind = f"tensors on {tensor.device}; use a group of another backend for them"
    elif tensor.layout is not torch.strided:
        kind = f"tensors of layout {tensor.layout} in this call; use to_dense()"
    elif tensor.is_nested or tensor.is_quantized:
        kind = "nested or quantized tensors"
    elif not is_allocated(tensor):
        kind = f"a {type(tensor).__name__} whose memory is freed, or is not its own"
    else:
        return
    raise NotImplementedError(f"the shm backend does not support {kind}")


def begin_write(tensors: list[Tensor]) -> None:
    """Raise if a tensor cannot be written, and tell autograd that saved values are now stale."""
    for tensor in tensors:
        if not tensor.is_contiguous() and any(
            size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        ):
            raise NotImplementedError("an expanded tensor cannot be written to; clone() it first")
    increment_version(tensors)


def memory_view(tensor: Tensor) -> memoryview | None:
    """Return the memory of a contiguous CPU tensor of real numbers, or `None` for any other."""
    if (
        type(tensor) is Tensor
        and tensor.dtype in _REAL_DTYPES
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_neg() or tensor.is_nested)
    ):
        try:  # the check of `is_allocated`, three times as fast
            start, size, storage = tensor.data_ptr(), tensor.nbytes, tensor.untyped_storage()
            if (base := storage.data_ptr()) and start + size <= base + storage.nbytes():
                return view(start, size)
        except RuntimeError:
            pass
    return None


def disjoint_views(output: Tensor, source: Tensor) -> tuple[memoryview, memoryview] | None:
    """Return the `memory_view` of both tensors, if they have one dtype and do not overlap."""
    written, read = memory_view(output), memory_view(source)
    if written and read and output.dtype is source.dtype:
        distance = source.data_ptr() - output.data_ptr()
        if not -len(read) < distance < len(written):
            return written, read
    return None


def _is_plain(tensor: Tensor) -> bool:
    """Return whether the tensor's bytes are its values, in order."""
    return tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj()


class Staging:
    """The memory for one call, in `written` and `read`. A tensor is copied only if it has to be.

    With `copy_outputs`, every output is copied, so that no tensor changes before `write_back`.
    """

    def __init__(self, written: Operand, read: Operand, *, copy_outputs: bool = False) -> None:
        self._copy_outputs = copy_outputs
        self._outputs = as_list(written)
        self._keep_alive = self._outputs + as_list(read)  # a view does not keep its memory alive
        self._output_copies: list[tuple[Tensor, Tensor]] = []
        self._spans: list[tuple[int, int]] = []
        self.written: Any = _each(self._for_writing, written)
        self.read: Any = _each(self._for_reading, read)

    def write_back(self) -> None:
        """Copy the results into the outputs that were staged, after the call has succeeded."""
        for tensor, copy in self._output_copies:
            with torch.inference_mode():  # in which every kind of tensor may be written
                tensor.data.copy_(copy)
        increment_version(self._outputs)  # autograd may have saved one since `begin_write`

    def _for_writing(self, tensor: Tensor) -> memoryview:
        if self._copy_outputs or not _is_plain(tensor):
            copy = self._copy(tensor)
            self._output_copies.append((tensor, copy))
            tensor = copy
        start, length = tensor.data_ptr(), tensor.nbytes
        self._spans.append((start, start + length))
        return view(start, length)

    def _for_reading(self, tensor: Tensor) -> memoryview:
        start, length = tensor.data_ptr(), tensor.nbytes
        is_overwritten = any(low < start + length and start < high for low, high in self._spans)
        if is_overwritten or not _is_plain(tensor):
            start = self._copy(tensor).data_ptr()
        return view(start, length)

    def _copy(self, tensor: Tensor) -> Tensor:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        self._keep_alive.append(copy)
        return copy


def _each(convert: Callable[[Tensor], memoryview], operand: Operand) -> object:
    if isinstance(operand, Tensor):
        return convert(operand)
    return None if operand is None else list(map(convert, operand))
