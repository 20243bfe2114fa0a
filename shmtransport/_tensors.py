"""Checks of torch tensors, for pickling and the backend, without importing torch."""

from typing import Any, cast


def _storage_span(tensor: Any) -> int:
    """Return the number of storage items from a strided tensor's first element to its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return int(tensor.numel())
    return 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def is_allocated(tensor: Any) -> bool:
    """Return whether every element of a strided tensor is in allocated memory.

    FSDP frees the storage of tensors that are still alive, and torch's transforms create tensors
    that have no storage.
    """
    try:
        storage = tensor.untyped_storage()
        end = (tensor.storage_offset() + (span := _storage_span(tensor))) * tensor.itemsize
        return not span or bool(storage.data_ptr() and end <= storage.nbytes())
    except RuntimeError:
        return False


def unchecked_sparse_tensors(torch: Any) -> list[Any]:
    """Return the list of unpickled sparse tensors that torch has yet to validate."""
    for_this_thread = getattr(torch._utils, "_get_sparse_tensors_to_validate", None)
    kept = for_this_thread() if for_this_thread else torch._utils._sparse_tensors_to_validate
    return cast(list[Any], kept)
