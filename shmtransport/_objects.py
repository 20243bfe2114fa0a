"""Objects as messages, with the memory of arrays and tensors kept out of pickle's stream.

An object with no such memory is a plain pickle. Any other is: a tag, a count and that many
lengths (little-endian u64s), then the pickle and each buffer, all on 64-byte boundaries.
"""

import ctypes
import functools
import importlib
import io
import operator
import pickle
import struct
import sys
import types
from collections.abc import Callable
from typing import Any

from shmtransport import _native
from shmtransport._tensors import is_allocated, unchecked_sparse_tensors

_TAG = b"\0objects"  # no pickle starts with a NUL
_ALIGNMENT = 64
_STEP_BYTES = 256 << 10  # of a pickle, that one thread decodes before it lets others run

Parts = tuple[bytes | bytearray | memoryview, ...]
Copy = Callable[[], object]


class Packer:
    """A pickler that collects its output in lists, and so copies nothing large.

    An array or a tensor that is not contiguous needs a copy. `on_copy` gets that as a call, which
    it has to make before the parts are sent.
    """

    def __init__(self, on_copy: Callable[[Copy], object] = operator.call) -> None:
        self.stream: list[bytes | bytearray] = []
        self.buffers: list[pickle.PickleBuffer] = []
        file = types.SimpleNamespace(write=self.stream.append)
        self.pickler = _Pickler(file, protocol=5, buffer_callback=self.buffers.append)
        self.pickler.on_copy = on_copy

    def parts(self) -> Parts:
        """Return the message for what was dumped. A part may be the object's own memory."""
        if not self.buffers:
            return tuple(self.stream)
        pieces: list[Parts] = [tuple(self.stream), *((each.raw(),) for each in self.buffers)]
        lengths = [sum(map(len, piece)) for piece in pieces]
        table = _TAG + struct.pack(f"<{len(pieces) + 1}Q", len(pieces), *lengths)
        parts: list[bytes | bytearray | memoryview] = [table]
        for piece, length_before in zip(pieces, [len(table), *lengths], strict=False):
            parts += (bytes(-length_before % _ALIGNMENT), *piece)
        return tuple(parts)


def dump(obj: object, on_copy: Callable[[Copy], object] = operator.call) -> Parts:
    """Pickle an object, and return the parts of its message. `on_copy` is that of `Packer`."""
    packer = Packer(on_copy)
    packer.pickler.dump(obj)
    return packer.parts()


def load(received: Any) -> Any:
    """Unpickle a message. Its arrays and tensors are views of `received`."""
    stream, *buffers = split(received)
    return pickle.loads(stream, buffers=buffers)


def load_in_steps(stream: memoryview, *buffers: memoryview) -> Any:
    """Unpickle the pieces of a message, and let other threads run while its bytes are copied."""
    try:
        return pickle.load(io.BufferedReader(_Reader(stream), _STEP_BYTES), buffers=buffers)
    # The caller would take the first for the end of the pipe, and no future can hold the second.
    except (EOFError, StopIteration) as error:
        raise pickle.UnpicklingError(f"the message cannot be unpickled: {error!r}") from error


def split(received: Any) -> list[memoryview]:
    """Return a message's pickle, and then each of its buffers."""
    message = memoryview(received)
    if message[: len(_TAG)] != _TAG:
        return [message]
    count = int.from_bytes(message[len(_TAG) : len(_TAG) + 8], "little")
    if not 0 < count <= len(message) // 8 - 2:
        return [message]  # which pickle refuses
    lengths = struct.unpack_from(f"<{count}Q", message, len(_TAG) + 8)
    end = len(_TAG) + 8 + 8 * count
    pieces = []
    for length in lengths:
        start = end + -end % _ALIGNMENT
        end = start + length
        pieces.append(message[start:end])
    return pieces


class _Reader(io.RawIOBase):
    """Like `io.BytesIO`, but it does not hold the GIL while it copies."""

    def __init__(self, data: memoryview) -> None:
        self._rest = data

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        piece, self._rest = self._rest[: len(target)], self._rest[len(target) :]
        _native.combine(target[: len(piece)], [piece], "sum", "uint8")  # of one input: a copy
        return len(piece)


class _Pickler(pickle.Pickler):
    """Passes the memory of arrays and CPU tensors as out-of-band buffers."""

    on_copy: Callable[[Copy], object]

    def reducer_override(self, obj: Any) -> Any:
        # A module that is not loaded can have no objects, so neither is imported here.
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if numpy and type(obj) is numpy.ndarray:
            return _reduce_array(numpy, obj, self.on_copy)
        if torch and isinstance(obj, torch.Tensor) and obj.is_cpu:
            return _reduce_tensor(torch, obj, self.on_copy)
        if torch and type(obj) is torch.UntypedStorage and obj.device.type == "cpu":
            # Torch pickles the storage of its newer dtypes in a way that it cannot load.
            return _rebuild_storage, (_memory_of(obj, obj.nbytes()),)
        return NotImplemented


def _reduce_array(numpy: Any, array: Any, on_copy: Callable[[Copy], object]) -> Any:
    """Make NumPy pass any array out of band; by itself it skips strided ones and dates."""
    if array.dtype.kind in "mM":
        return type(array).view, (array.view("i8"), array.dtype)
    if array.flags.forc or array.dtype.hasobject:
        return array.__reduce_ex__(5)
    memory = numpy.empty(array.nbytes, "u1")
    on_copy(functools.partial(numpy.copyto, numpy.ndarray(array.shape, array.dtype, memory), array))
    return numpy.ndarray, (array.shape, array.dtype, pickle.PickleBuffer(memory))


def _reduce_tensor(torch: Any, tensor: Any, on_copy: Callable[[Copy], object]) -> Any:
    if tensor.layout is not torch.strided:
        rebuild, arguments, *rest = tensor.__reduce_ex__(5)
        return _rebuild_sparse, (rebuild, arguments), *rest
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or torch.nn.parameter.is_lazy(tensor) or tensor.is_nested:
        return NotImplemented
    if not is_allocated(tensor):
        raise RuntimeError("cannot send a tensor whose memory is freed, or is not its own")
    if type(tensor) is not torch.Tensor or vars(tensor) or tensor.is_quantized:
        return NotImplemented
    dense = tensor.detach()
    for axis, step in enumerate(dense.stride()):
        if not step and dense.shape[axis]:  # an expanded tensor sends each value once
            dense = dense.narrow(axis, 0, 1)
    # Taken in the order of its memory, a transposed or channels-last tensor needs no copy.
    order = sorted(range(dense.dim()), key=dense.stride, reverse=True)
    dense = source = dense.permute(order)
    if source.is_conj() or source.is_neg() or not source.is_contiguous():
        dense = source.new_empty(source.shape)
        on_copy(functools.partial(_copy_tensor, torch, dense, source))
    details = (dense.dtype, tuple(dense.shape), order, tuple(tensor.shape), tensor.requires_grad)
    return _rebuild_tensor, (_memory_of(dense, dense.nbytes), *details)


def _copy_tensor(torch: Any, target: Any, source: Any) -> None:
    with torch.inference_mode():  # in which the target may have been made, on another thread
        if source.itemsize == 1 and not source.is_neg():  # torch cannot copy some of those dtypes
            target, source = target.view(torch.uint8), source.view(torch.uint8)
        target.copy_(source)


def _memory_of(owner: Any, size: int) -> pickle.PickleBuffer:
    memory: Any = (ctypes.c_char * size).from_address(owner.data_ptr())
    memory.owner = owner
    return pickle.PickleBuffer(memory if size else bytearray())


# Pickles name these functions, so their names and arguments are part of the wire format.


def _rebuild_tensor(
    memory: memoryview,
    dtype: Any,
    dense_shape: tuple[int, ...],
    order: list[int],
    shape: tuple[int, ...],
    requires_grad: bool,
) -> Any:
    dense = _as_tensor(memory, dtype).view(dense_shape)
    tensor = dense.permute([order.index(axis) for axis in range(len(order))]).expand(shape)
    return tensor.detach().requires_grad_(requires_grad)


def _rebuild_storage(memory: memoryview) -> Any:
    torch = importlib.import_module("torch")
    storage = _as_tensor(memory, torch.uint8).untyped_storage()
    return torch.TypedStorage(wrap_storage=storage, dtype=torch.uint8, _internal=True)


def _as_tensor(memory: memoryview, dtype: Any) -> Any:
    torch = sys.modules["torch"]
    if not memory:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype)


def _rebuild_sparse(rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Rebuild a sparse tensor, and take it out of a list in which torch would keep it for ever."""
    kept = unchecked_sparse_tensors(sys.modules["torch"])
    count = len(kept)
    try:
        return rebuild(*arguments)
    finally:
        del kept[count:]
