"""Objects as messages, with the memory of arrays and tensors kept out of pickle's stream.

An object with no such memory is a plain pickle. Any other is: a tag, a count and that many
lengths (little-endian u64s), then the pickle and each buffer, all on 64-byte boundaries.
"""

import ctypes
import pickle
import struct
import sys
import types
from typing import Any

_TAG = b"\0objects"  # no pickle starts with a NUL
_ALIGNMENT = 64

Parts = tuple[bytes | bytearray | memoryview, ...]


class Packer:
    """A pickler that writes into lists, and so copies nothing large."""

    def __init__(self) -> None:
        self.stream: list[bytes | bytearray] = []
        self.buffers: list[pickle.PickleBuffer] = []
        file = types.SimpleNamespace(write=self.stream.append)
        self.pickler = _Pickler(file, protocol=5, buffer_callback=self.buffers.append)

    def parts(self) -> Parts:
        """The message for what was dumped. Parts that are not `bytes` are the object's memory."""
        if not self.buffers:
            return tuple(self.stream)
        pieces: list[Parts] = [tuple(self.stream), *((each.raw(),) for each in self.buffers)]
        lengths = [sum(map(len, piece)) for piece in pieces]
        table = _TAG + struct.pack(f"<{len(pieces) + 1}Q", len(pieces), *lengths)
        parts: list[bytes | bytearray | memoryview] = [table]
        for piece, length_before in zip(pieces, [len(table), *lengths], strict=False):
            parts += (bytes(-length_before % _ALIGNMENT), *piece)
        return tuple(parts)


def dump(obj: object) -> Parts:
    packer = Packer()
    packer.pickler.dump(obj)
    return packer.parts()


def load(received: Any) -> Any:
    """Takes what `_recv_block` gives."""
    if type(received) is bytes:
        return pickle.loads(received)
    message = memoryview(received)
    if message[: len(_TAG)] != _TAG:
        return pickle.loads(message)
    (count,) = struct.unpack_from("<Q", message, len(_TAG))
    lengths = struct.unpack_from(f"<{count}Q", message, len(_TAG) + 8)
    end = len(_TAG) + 8 + 8 * count
    pieces = []
    for length in lengths:
        start = end + -end % _ALIGNMENT
        end = start + length
        pieces.append(message[start:end])
    return pickle.loads(pieces[0], buffers=pieces[1:])


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # A module that is not loaded can have no objects, so neither is imported here.
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if numpy and type(obj) is numpy.ndarray:
            return _reduce_array(obj)
        if torch and type(obj) is torch.Tensor and _is_plain_memory(torch, obj):
            return _reduce_tensor(obj)
        return NotImplemented


def _reduce_array(array: Any) -> Any:
    """NumPy keeps only contiguous arrays out of the stream, and none of dates or durations."""
    if array.dtype.kind in "mM":
        return type(array).view, (array.view("i8"), array.dtype)
    return (array if array.flags.forc else array.copy()).__reduce_ex__(5)


def _is_plain_memory(torch: Any, tensor: Any) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or vars(tensor))
        and tensor.numel() > 0
        and tensor.data_ptr() != 0  # torch has tensors of zeros with no memory
        and 0 not in tensor.stride()  # an expanded tensor is far smaller as torch pickles it
    )


def _reduce_tensor(tensor: Any) -> Any:
    dense = tensor.detach().resolve_conj().resolve_neg()
    # Taken in the order of its memory, a transposed or channels-last tensor needs no copy.
    order = sorted(range(dense.dim()), key=dense.stride, reverse=True)
    dense = dense.permute(order).contiguous()
    memory: Any = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
    memory.owner = dense
    details = (dense.dtype, tuple(dense.shape), order, tensor.requires_grad)
    return _rebuild_tensor, (pickle.PickleBuffer(memory), *details)


def _rebuild_tensor(
    memory: memoryview, dtype: Any, shape: tuple[int, ...], order: list[int], requires_grad: bool
) -> Any:
    """Pickles name this function, so its name and arguments are part of the wire format."""
    dense = sys.modules["torch"].frombuffer(memory, dtype=dtype).view(shape)
    tensor = dense.permute([order.index(axis) for axis in range(len(order))])
    return tensor.detach().requires_grad_(requires_grad)
