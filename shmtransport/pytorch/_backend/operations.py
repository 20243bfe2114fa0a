"""torch's collectives and point-to-point calls, each translated into calls of a `Group`.

torch calls these methods by name, from Python or from C++, and the names and signatures differ
between its versions. Each method therefore accepts every form that a supported torch uses.
"""

import datetime
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version as increment_version
from torch._C._distributed_c10d import AllreduceOptions, BarrierOptions, ReduceOp

from shmtransport._group.collectives.base import ALL_RANKS
from shmtransport._group.group import Group
from shmtransport._group.send_recv import Receive, Send
from shmtransport.pytorch._backend import arguments, sparse, tensors
from shmtransport.pytorch._backend.arguments import by_rank, op_of, root_of, single
from shmtransport.pytorch._backend.observers import is_simulated, record
from shmtransport.pytorch._backend.scheduler import Scheduler
from shmtransport.pytorch._backend.steps import Step, prepare, read_by, written_by
from shmtransport.pytorch._backend.tensors import DTYPE_NAMES, memory_view
from shmtransport.pytorch._backend.work import (
    CompletedWork,
    DeferredWork,
    GroupContext,
    RecvWork,
    Work,
)
from shmtransport.pytorch._dynamo import never_compiled

_C10D_GLOBALS = vars(torch.distributed.distributed_c10d)
_MIN_TIMEOUT = datetime.timedelta(milliseconds=1)
_SUM: Any = ReduceOp.SUM
_Base: Any = torch.distributed.ProcessGroup  # its stubs describe C++ overloads


@never_compiled
class Operations(_Base):  # type: ignore[misc]
    """The communicating methods of `ProcessGroup`, on a group that has already formed."""

    def __init__(self, group: Group, context: GroupContext) -> None:
        super().__init__(group.rank, group.size)
        self._group, self._context = group, context
        self._state, self._collectives = group._state, group._collectives
        self._scheduler = Scheduler(group, context)
        self._done = CompletedWork([], context)

    # Reductions

    def allreduce(
        self, inputs: Any, opts: Any = None, timeout: Any = None, *, op: Any = None
    ) -> Work:
        """Reduce one tensor in place, on every rank."""
        scheduler = self._scheduler
        if (
            type(opts) is AllreduceOptions
            and scheduler.is_next(opts)
            and opts.reduceOp == _SUM
            and len(inputs) == 1
            and (buffer := memory_view(inputs[0]))
        ):
            increment_version(inputs)
            reduce, dtype = self._collectives.reduce, DTYPE_NAMES[inputs[0].dtype]
            if opts.asyncOp:
                queue = partial(self.allreduce_coalesced, inputs, opts)
                return scheduler.start_sum(inputs, buffer, dtype, queue)
            # torch's own functions only wait on the handle, so they can all share one. Creating a
            # handle would add about 10% to a small call.
            is_dropped = sys._getframe(1).f_globals is _C10D_GLOBALS
            work = self._done if is_dropped else CompletedWork(inputs, self._context)
            return scheduler.run_inline(work, reduce, buffer, "sum", dtype, ALL_RANKS)
        tensor, op = single(inputs), arguments.given_op(opts, op)
        if not (tensor.is_sparse and tensor.is_cpu) or is_simulated([tensor]):
            return self.allreduce_coalesced([tensor], timeout or opts, op=op)
        sparse.check(tensor, op_of(opts, op, [tensor]))
        job = partial(sparse.all_reduce, self._group, tensor)
        return self._start("sparse_all_reduce", [tensor], timeout or opts, job, [tensor])

    def allreduce_coalesced(self, inputs: Any, opts: Any = None, *, op: Any = None) -> Work:
        """Reduce several tensors in place, as one collective."""
        op = op_of(opts, op, inputs)

        def call(buffer: Any, _: None, dtype: str) -> None:
            self._group.all_reduce(buffer, op, dtype=dtype)

        steps = [Step(call, tensor) for tensor in inputs]
        return self._collective(opts, steps, name=f"all_reduce ({op})")

    def reduce(
        self,
        inputs: Any,
        opts: Any = None,
        op: Any = None,
        timeout: Any = None,
        *,
        root: Any = None,
    ) -> Work:
        """Reduce one tensor into the root's."""
        tensor = single(inputs)
        root, op = root_of(opts, root), op_of(opts, op, [tensor])

        def call(written: Any, read: Any, dtype: str) -> None:
            self._group.reduce(written if read is None else read, root, op, dtype=dtype)

        step = Step(call, tensor) if root == self.rank() else Step(call, None, tensor)
        return self._collective(timeout or opts, [step], "reduce", results=[tensor])

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, *, op: Any = None
    ) -> Work:
        """Reduce a list with a tensor for each rank, and give each rank its own result."""
        op = arguments.given_op(opts, op)
        return self._reduce_scatter([single(outputs)], [by_rank(inputs)], timeout or opts, op)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> Work:
        """Reduce `whole`, and give each rank an equal part of the result."""
        return self._reduce_scatter([output], [whole], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        """Run `reduce_scatter_single` on several pairs of tensors, as one collective."""
        return self._reduce_scatter(outputs, inputs, opts)

    def _reduce_scatter(self, outputs: Any, inputs: Any, opts: Any, op: Any = None) -> Work:
        op = op_of(opts, op, outputs)

        def call(output: Any, parts: Any, dtype: str) -> None:
            self._group.reduce_scatter(output, parts, op, dtype=dtype)

        steps = [Step(call, *pair) for pair in zip(outputs, inputs, strict=True)]
        return self._collective(opts, steps, name=f"reduce_scatter ({op})")

    # Collectives that move data without reducing it

    def broadcast(
        self, inputs: Any, opts: Any = None, timeout: Any = None, *, root: Any = None
    ) -> Work:
        """Copy the root's tensor to every rank."""
        tensor, root = single(inputs), root_of(opts, root)

        def call(written: Any, read: Any, dtype: str) -> None:
            self._group.broadcast(written if read is None else read, root, dtype=dtype)

        step = Step(call, None, tensor) if root == self.rank() else Step(call, tensor)
        return self._collective(timeout or opts, [step], "broadcast", results=[tensor])

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None) -> Work:
        """Collect every rank's tensor into a list, on every rank."""
        opts = timeout or opts
        return self.all_gather_single_coalesced([by_rank(outputs)], [single(inputs)], opts)

    def all_gather_single(self, whole: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        """Collect every rank's tensor into `whole`, on every rank."""
        if work := self._move_directly(self._group.all_gather, whole, tensor, opts):
            return work
        return self.all_gather_single_coalesced([whole], [tensor], opts)

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        """Run `allgather` on several tensors, as one collective. `outputs` has a list per rank."""
        by_input = [list(parts) for parts in zip(*outputs, strict=True)]
        return self.all_gather_single_coalesced(by_input, inputs, opts)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        """Run `all_gather_single` on several pairs of tensors, as one collective."""

        def call(parts: Any, buffer: Any, dtype: str) -> None:
            self._group.all_gather(parts, buffer, dtype=dtype)

        steps = [Step(call, *pair) for pair in zip(outputs, inputs, strict=True)]
        return self._collective(opts, steps, name="all_gather")

    def gather(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, *, root: Any = None
    ) -> Work:
        """Collect every rank's tensor into a list on the root."""
        return self._gather(by_rank(outputs), single(inputs), timeout or opts, root_of(opts, root))

    def gather_single(self, whole: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        """Collect every rank's tensor into the root's `whole`."""
        root = root_of(opts, None)
        return self._gather(whole if root == self.rank() else None, tensor, opts, root)

    def _gather(self, outputs: tensors.Operand, tensor: Tensor, opts: Any, root: int) -> Work:
        def call(parts: Any, buffer: Any, dtype: str) -> None:
            self._group.gather(parts, buffer, root, dtype=dtype)

        return self._collective(opts, [Step(call, outputs, tensor)], "gather")

    def scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, *, root: Any = None
    ) -> Work:
        """Give each rank its tensor from the root's list."""
        root = root_of(opts, root)

        def call(buffer: Any, parts: Any, dtype: str) -> None:
            self._group.scatter(buffer, parts, root, dtype=dtype)

        step = Step(call, single(outputs), by_rank(inputs))
        return self._collective(timeout or opts, [step], "scatter")

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        """Send each rank its tensor from `inputs`, and receive one from each into `outputs`."""
        step = Step(self._all_to_all, list(outputs), list(inputs))
        return self._collective(opts, [step], "all_to_all")

    def all_to_all_single(
        self,
        output: Tensor,
        whole: Tensor,
        output_sizes: Any,
        input_sizes: Any,
        opts: Any = None,
        timeout: Any = None,
    ) -> Work:
        """Run `alltoall` on the rows of two tensors. Empty sizes mean an even split."""
        written = arguments.split(output, output_sizes, self.size())
        read = arguments.split(whole, input_sizes, self.size())
        is_even = written is output and read is whole
        if is_even and (work := self._move_directly(self._group.all_to_all, output, whole, opts)):
            return work
        step = Step(self._all_to_all, written, read, has_shapes=False)
        return self._collective(timeout or opts, [step], "all_to_all", results=[output])

    def _all_to_all(self, outputs: Any, inputs: Any, dtype: str) -> None:
        self._group.all_to_all(outputs, inputs, dtype=dtype)

    def barrier(self, opts: Any = None, timeout: Any = None) -> Work:
        """Wait for all ranks. A timeout names every late rank, on every rank."""
        if is_simulated([]):
            return self._done
        return self._start("barrier", [], timeout or opts, self._group.barrier, [])

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Run `barrier`, which always names every late rank, whatever `wait_all_ranks` says."""
        opts: Any = BarrierOptions()
        opts.asyncOp = False
        if timeout is not None:
            opts.timeout = max(timeout, _MIN_TIMEOUT)  # zero would mean no limit
        self.barrier(opts)

    # Older versions of torch call these names. Newer ones still define them, and their own
    # definitions would look for a backend in C++.
    gather_into_tensor = gather_single
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # Point-to-point calls, which are not ordered with the collectives

    def send(self, inputs: Any, to: int, tag: int = 0) -> Work:
        """Send one tensor to the rank `to`."""
        if is_simulated(given := [single(inputs)]):
            return CompletedWork(given, self._context)
        tensor, dtype = _p2p_operand(inputs)
        staging = tensors.Staging(None, tensor)
        send = Send(self._state, staging.read, to, tag, dtype, owner=staging)
        if arguments.is_blocking():
            return DeferredWork(partial(record, "send", given, send.run), self._context)
        context = self._context
        return record("send", given, lambda: Work(given, context, context.call(send.post)))

    def recv(self, outputs: Any, source: int | None, tag: int = 0) -> Work:
        """Receive one tensor from the rank `source`, or from any rank if that is `None`."""
        if is_simulated(given := [single(outputs)]):
            return CompletedWork(given, self._context)
        tensor, dtype = _p2p_operand(outputs)
        tensors.begin_write([tensor])
        staging, timeout = tensors.Staging(tensor, None), self._group.timeout
        receive = Receive(self._state, staging.written, source, tag, dtype, staging.write_back)
        name, context = "recvAnySource" if source is None else "recv", self._context
        if arguments.is_blocking():
            return DeferredWork(lambda: record(name, given, lambda: receive.run(timeout)), context)
        post = partial(context.call, RecvWork, [tensor], context, receive, timeout)
        return record(name, given, post)

    def recv_anysource(self, outputs: Any, tag: int = 0) -> Work:
        """Receive one tensor from any rank."""
        return self.recv(outputs, None, tag)

    recvAnysource = recv_anysource  # noqa: N815 (the name under which C++ looks for it)

    # The two paths of a collective

    def _move_directly(self, call: Any, output: Tensor, source: Tensor, opts: Any) -> Work | None:
        """Make the call on the direct path, or return `None` if it needs the worker or a copy."""
        scheduler = self._scheduler
        if not (scheduler.is_direct(opts) and (buffers := tensors.disjoint_views(output, source))):
            return None
        increment_version(results := [output])
        work = CompletedWork(results, self._context)
        return scheduler.run_inline(work, call, *buffers, DTYPE_NAMES[source.dtype])

    def _collective(
        self, opts: Any, steps: list[Step], name: str, results: list[Tensor] | None = None
    ) -> Work:
        """Make the call on the general path. By default, its results are the written tensors."""
        # Callers pass a list, and not `*steps`: Python checks for Ctrl-C after a call with a star,
        # and would then drop the handle of a collective that has been queued.
        written, read = written_by(steps), read_by(steps)
        if is_simulated(written + read):
            return CompletedWork(results or written, self._context)
        job = prepare(self._group, steps, name)
        return self._start(name.partition(" ")[0], read or written, opts, job, results or written)

    def _start(
        self, name: str, inputs: list[Tensor], opts: Any, job: Callable[[], None], results: Any
    ) -> Work:
        """Run or queue a job. The profiler lists it under `name`, with the shapes of `inputs`."""
        return record(name, inputs, lambda: self._scheduler.start(opts, job, results))


def _p2p_operand(operand: Any) -> tuple[Tensor, str]:
    """Check the one tensor of a send or a receive, and return it with the name of its dtype."""
    (tensor,) = tensors.as_list(tensors.unwrap(single(operand)))
    return tensor, DTYPE_NAMES[tensors.common_dtype([tensor])]
