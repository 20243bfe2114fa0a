"""A collective on the general path, as steps. A coalesced one has a step for each tensor."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shmtransport._group.group import Group
from shmtransport.pytorch._backend import arguments, tensors
from shmtransport.pytorch._backend.tensors import DTYPE_NAMES, Operand, Staging, as_list, unwrap


class Step(NamedTuple):
    """One call of the group, which is made as `call(written, read, dtype)`."""

    call: Callable[[Any, Any, str], object]
    written: Operand
    read: Operand = None
    has_shapes: bool = True  # false if its lists are slices of one tensor


def written_by(steps: Sequence[Step]) -> list[Tensor]:
    """Return the tensors that the steps write."""
    return [tensor for step in steps for tensor in as_list(step.written)]


def read_by(steps: Sequence[Step]) -> list[Tensor]:
    """Return the tensors that the steps only read."""
    return [tensor for step in steps for tensor in as_list(step.read)]


def prepare(group: Group, steps: Sequence[Step], name: str) -> Callable[[], None]:
    """Check the tensors, and return a job that runs the steps.

    Only the job reads the values, because earlier calls may still be writing them. Several steps
    form one collective, called `name`: the ranks first compare it as a whole, and no tensor changes
    until every step has run.
    """
    for step in steps:
        if step.has_shapes:
            arguments.check_shapes(step.written, step.read, group.rank)
    steps = [Step(step.call, unwrap(step.written), unwrap(step.read)) for step in steps]
    dtypes = [
        DTYPE_NAMES[tensors.common_dtype(as_list(step.written) + as_list(step.read))]
        for step in steps
    ]
    tensors.begin_write(written_by(steps))
    is_coalesced = len(steps) != 1

    def job() -> None:
        if is_coalesced:
            layout = zlib.crc32(repr([dtypes, list(map(_total_bytes, steps))]).encode())
            group._agree(f"{name} of {len(steps)} tensors, layout {layout:08x}")
        stagings = [Staging(step.written, step.read, copy_outputs=is_coalesced) for step in steps]
        for step, staging, dtype in zip(steps, stagings, dtypes, strict=True):
            step.call(staging.written, staging.read, dtype)
        for staging in stagings:
            staging.write_back()

    return job


def _total_bytes(step: Step) -> int:
    """Return the size of the operand with every rank's part, which is equal on all ranks."""
    return max(sum(each.nbytes for each in as_list(side)) for side in (step.written, step.read))
