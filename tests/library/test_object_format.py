"""The bytes of a message with arrays, which every release of one protocol version has to read."""

import pickle
import struct

import numpy as np
import pytest
import torch

from shmtransport import _objects


def test_a_table_of_lengths_is_followed_by_pieces_on_64_byte_boundaries():
    arrays = [np.full(size, size, "u1") for size in (3, 64, 1)]
    message = b"".join(_objects.dump(arrays))
    tag, count, pickled, *lengths = struct.unpack_from("<8s5Q", message)
    assert (tag, count, lengths) == (b"\0objects", 4, [3, 64, 1])
    buffers = message[64 + pickled + -pickled % 64 :]
    assert buffers == b"\3\3\3" + bytes(61) + b"@" * 64 + b"\1"
    assert pickle.loads(message[64:], buffers=[bytes(size) for size in lengths])[0].shape == (3,)


@pytest.mark.parametrize("count", [0, *range(4, 8)])
def test_the_table_may_end_anywhere_in_a_line(count):
    arrays = [np.full(1, number) for number in range(count)]
    message = b"".join(_objects.dump(arrays))
    assert _objects.load(message) == arrays
    assert message.startswith(b"\x80\x05") == (not count)


@pytest.mark.parametrize(
    ("tensor", "sent"),
    [
        (torch.arange(2, dtype=torch.int8).expand(9, 2), b"\0\1"),
        (torch.arange(2, dtype=torch.int8)[:, None].expand(2, 9), b"\0\1"),
        (torch.arange(6, dtype=torch.int8).view(2, 3).T, bytes(range(6))),
        (torch.arange(6, dtype=torch.int8)[::2], b"\0\2\4"),
        (torch.ones(1, dtype=torch.int8).expand(0), b""),
    ],
)
def test_a_tensor_is_sent_once_in_the_order_of_its_memory(tensor, sent):
    parts = _objects.dump(tensor)
    assert bytes(parts[-1]) == sent
    assert torch.equal(_objects.load(bytearray(b"".join(parts))), tensor)


@pytest.mark.parametrize("is_inferring", [False, True])
def test_copies_can_be_made_later_and_in_another_mode(is_inferring):
    records = np.array([(n, n) for n in range(6)], [("at", "M8[s]"), ("value", ">i2")])[::2]
    copies = []
    with torch.inference_mode(is_inferring):
        numbers = torch.arange(6) * 1j
        tensors = [numbers[::2], numbers.conj(), numbers.conj().imag, torch.arange(6).bool()[::2]]
        parts = _objects.dump([records, *tensors], copies.append)
    assert len(copies) == 5
    for copy in copies:
        copy()
    array, *loaded = _objects.load(bytearray(b"".join(parts)))
    assert (array.dtype, array.tolist()) == (records.dtype, records.tolist())
    assert list(map(torch.equal, loaded, tensors)) == [True] * 4
