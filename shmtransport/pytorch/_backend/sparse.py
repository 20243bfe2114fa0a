"""The sum of sparse tensors, which DDP needs for an embedding with sparse gradients."""

import torch
from torch import Tensor

from shmtransport._group.group import Group
from shmtransport.pytorch._backend.tensors import DTYPE_NAMES, Staging


def check(tensor: Tensor, op: str) -> None:
    """Raise unless `all_reduce` can do what the call asks."""
    if op != "sum":
        raise NotImplementedError("the shm backend reduces sparse tensors only with ReduceOp.SUM")
    # torch passes a complex tensor as a real view, and the sum would replace only that view.
    if tensor._base is not None and tensor._base.is_complex():
        raise NotImplementedError("the shm backend does not support complex sparse tensors")


def all_reduce(group: Group, tensor: Tensor) -> None:
    """Replace a COO tensor with the coalesced sum of every rank's, added in the order of ranks."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        own = tensor.coalesce()
        shape = list(own.shape)
        group._agree(f"sparse all_reduce of {own.dtype} {shape}, sparse_dim {own.sparse_dim()}")
        counts = _concatenate(group, torch.tensor([own._nnz()], device="cpu"), [1] * group.size)
        indices = _concatenate(group, own.indices().T, counts.tolist()).T
        values = _concatenate(group, own.values(), counts.tolist())
        total = torch.sparse_coo_tensor(
            indices, values, shape, device="cpu", check_invariants=False
        )
        tensor.copy_(total.coalesce())


def _concatenate(group: Group, rows: Tensor, counts: list[int]) -> Tensor:
    """Return the rows of all ranks. `counts` says how many each has."""
    whole = rows.new_empty((sum(counts), *rows.shape[1:]))
    staging = Staging(list(whole.split_with_sizes(counts)), rows)
    group.all_gather(staging.written, staging.read, dtype=DTYPE_NAMES[rows.dtype])
    return whole
