"""The backend behind `torch.distributed.init_process_group("shm")`.

torch finds it through an entry point. Where those are turned off, import this module first.
"""

import atexit
import concurrent.futures
import datetime
import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._distributed_c10d import ReduceOp

import shmtransport_autoload
from shmtransport._exits import has_crashed
from shmtransport._group.report import GroupSelection, GroupStats
from shmtransport.pytorch._backend import arguments, errors, tensors
from shmtransport.pytorch._backend.arguments import by_rank, op_of, root_of, single
from shmtransport.pytorch._backend.gloo import GlooBridgedGroup
from shmtransport.pytorch._backend.rendezvous import fresh_store
from shmtransport.pytorch._backend.tensors import DTYPE_NAMES, Operand, as_it_lies
from shmtransport.pytorch._backend.work import Finished, Receipt, Work
from shmtransport.pytorch._backend.worker import Worker

__all__ = ["ProcessGroup"]

_CPU = torch.device("cpu")
_SUM: Any = ReduceOp.SUM
_MOST_CALLBACKS = 256  # at once; a thread starts only when all the others are busy
_logger = logging.getLogger("shmtransport")
_warned_of: set[tuple[str, str]] = set()
_Base: Any = torch.distributed.ProcessGroup  # its stubs describe C++ overloads


class _Step(NamedTuple):
    """One call of the group's, as `call(written, read, dtype)`."""

    call: Callable[[Any, Any, str], object]
    written: Operand
    read: Operand = None
    has_shapes: bool = True  # not if its lists are only pieces of a whole tensor


class ProcessGroup(_Base):  # type: ignore[misc]
    """What torch makes for "shm". Besides torch's own members, it has `selection` and `stats`."""

    def __init__(self, settings: Any, options: object = None) -> None:
        if options is not None:
            raise TypeError("the shm backend takes no pg_options; see SHMTRANSPORT_TRANSPORTS")
        rank, size = settings.group_rank, settings.group_size
        super().__init__(rank, size)
        self._store = settings.store
        self._global_ranks = list(settings.global_ranks_in_group)
        self._name, self._description = settings.group_id, "undefined"
        timeout = settings.timeout.total_seconds()
        try:
            store = fresh_store(settings.store, rank, size, timeout)
            self._group = GlooBridgedGroup(store, rank, size, timeout)
        except errors.FAILURES as error:
            raise self._for_torch(error) from None
        self._worker = Worker()
        self._callbacks = concurrent.futures.ThreadPoolExecutor(_MOST_CALLBACKS, "shm-callback")
        self._done = Finished([], self._callbacks)
        atexit.register(self._end_with_the_process)
        _warn_if_slow(self.selection, rank)

    @property
    def selection(self) -> GroupSelection:
        """As for `shmtransport.Group`: how each rank is reached, and why not faster."""
        return self._group.selection

    @property
    def stats(self) -> GroupStats:
        """As for `shmtransport.Group`: `shared_bytes`, `socket_bytes` and `gloo_bytes`."""
        return self._group.stats

    # Reductions

    def allreduce(self, inputs: Any, opts: Any = None, *, op: Any = None) -> Work:
        if (
            self._is_direct(opts)
            and opts.reduceOp == _SUM
            and len(inputs) == 1
            and (buffer := as_it_lies(inputs[0]))
        ):
            try:
                with self._worker.turn:
                    self._group.all_reduce(buffer, "sum", dtype=DTYPE_NAMES[inputs[0].dtype])
            except errors.FAILURES as error:
                raise self._for_torch(error) from None
            return self._done
        return self.allreduce_coalesced([single(inputs)], opts, op=op)

    def allreduce_coalesced(self, inputs: Any, opts: Any = None, *, op: Any = None) -> Work:
        op = op_of(opts, op, inputs)

        def call(buffer: Any, _: None, dtype: str) -> None:
            self._group.all_reduce(buffer, op, dtype=dtype)

        return self._collective(opts, *(_Step(call, tensor) for tensor in inputs))

    def reduce(self, inputs: Any, opts: Any = None, op: Any = None, *, root: Any = None) -> Work:
        tensor = single(inputs)
        root, op = root_of(opts, root), op_of(opts, op, [tensor])

        def call(buffer: Any, _: None, dtype: str) -> None:
            self._group.reduce(buffer, root, op, dtype=dtype)

        return self._collective(opts, _Step(call, tensor))

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, *, op: Any = None
    ) -> Work:
        return self._reduce_scatter([single(outputs)], [by_rank(inputs)], opts, op)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> Work:
        return self._reduce_scatter([output], [whole], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._reduce_scatter(outputs, inputs, opts)

    def _reduce_scatter(self, outputs: Any, inputs: Any, opts: Any, op: Any = None) -> Work:
        op = op_of(opts, op, outputs)

        def call(output: Any, parts: Any, dtype: str) -> None:
            self._group.reduce_scatter(output, parts, op, dtype=dtype)

        pairs = zip(outputs, inputs, strict=True)
        return self._collective(opts, *(_Step(call, *pair) for pair in pairs))

    # Collectives that only move

    def broadcast(self, inputs: Any, opts: Any = None, *, root: Any = None) -> Work:
        tensor, root = single(inputs), root_of(opts, root)

        def call(written: Any, read: Any, dtype: str) -> None:
            self._group.broadcast(written if read is None else read, root, dtype=dtype)

        if root == self.rank():
            return self._collective(opts, _Step(call, None, tensor), results=[tensor])
        return self._collective(opts, _Step(call, tensor))

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([by_rank(outputs)], [single(inputs)], opts)

    def all_gather_single(self, whole: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        if self._moves_directly(self._group.all_gather, whole, tensor, opts):
            return self._done
        return self.all_gather_single_coalesced([whole], [tensor], opts)

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        """Here `outputs` has a list for each rank."""
        by_input = [list(parts) for parts in zip(*outputs, strict=True)]
        return self.all_gather_single_coalesced(by_input, inputs, opts)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        def call(parts: Any, buffer: Any, dtype: str) -> None:
            self._group.all_gather(parts, buffer, dtype=dtype)

        pairs = zip(outputs, inputs, strict=True)
        return self._collective(opts, *(_Step(call, *pair) for pair in pairs))

    def gather(self, outputs: Any, inputs: Any, opts: Any = None, *, root: Any = None) -> Work:
        root = root_of(opts, root)

        def call(parts: Any, buffer: Any, dtype: str) -> None:
            self._group.gather(parts, buffer, root, dtype=dtype)

        return self._collective(opts, _Step(call, by_rank(outputs), single(inputs)))

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, *, root: Any = None) -> Work:
        root = root_of(opts, root)

        def call(buffer: Any, parts: Any, dtype: str) -> None:
            self._group.scatter(buffer, parts, root, dtype=dtype)

        return self._collective(opts, _Step(call, single(outputs), by_rank(inputs)))

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._collective(opts, _Step(self._exchange, list(outputs), list(inputs)))

    def all_to_all_single(
        self, output: Tensor, whole: Tensor, output_sizes: Any, input_sizes: Any, opts: Any = None
    ) -> Work:
        written = arguments.split(output, output_sizes, self.size())
        read = arguments.split(whole, input_sizes, self.size())
        is_even = written is output and read is whole
        if is_even and self._moves_directly(self._group.all_to_all, output, whole, opts):
            return self._done
        step = _Step(self._exchange, written, read, has_shapes=False)
        return self._collective(opts, step, results=[output])

    def _exchange(self, outputs: Any, inputs: Any, dtype: str) -> None:
        self._group.all_to_all(outputs, inputs, dtype=dtype)

    def barrier(self, opts: Any = None) -> Work:
        return self._start(opts, self._group.barrier, [])

    # torch keeps these older names, and its own versions of them would not come here.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # Point to point. These take no turn among the collectives.

    def send(self, inputs: Any, to: int, tag: int = 0) -> Work:
        tensor = tensors.settled(single(inputs))
        dtype = DTYPE_NAMES[tensors.common_dtype(tensors.listed(tensor))]
        staging = tensors.Staging(None, tensor)
        post = functools.partial(self._group._messages.post_send, staging.read, to, tag, dtype)
        posted = self._guarded(post)
        if posted.done() and not posted.exception():
            return Finished(list(inputs), self._callbacks)
        # Naming `staging` there keeps its tensors alive until the send has ended.
        outcome = self._outcome_of(posted, lambda: staging and posted.result())
        return Work(outcome, list(inputs), self._callbacks)

    def recv(self, outputs: Any, source: int | None, tag: int = 0) -> Work:
        tensor = tensors.settled(single(outputs))
        dtype = DTYPE_NAMES[tensors.common_dtype(tensors.listed(tensor))]
        staging = tensors.Staging(tensor, None)
        post = functools.partial(
            self._group._messages.post_receive, staging.written, source, tag, dtype
        )
        posted = self._guarded(post)

        def take() -> int:
            if posted.cancelled():
                sender = "any rank" if source is None else f"rank {source}"
                raise TimeoutError(f"timed out: no message with tag {tag} came from {sender}")
            rank: int = posted.result()
            staging.write_back()
            return rank

        outcome, outputs = self._outcome_of(posted, take), tensors.listed(tensor)
        return Receipt(outcome, outputs, self._callbacks, self._group.timeout, posted.cancel)

    def _outcome_of(
        self, posted: concurrent.futures.Future[Any], finish: Callable[[], Any]
    ) -> concurrent.futures.Future[Any]:
        outcome = concurrent.futures.Future[Any]()

        def pass_on(_: object) -> None:
            try:
                outcome.set_result(self._guarded(finish))
            except Exception as error:
                outcome.set_exception(error)

        posted.add_done_callback(pass_on)
        return outcome

    def recv_anysource(self, outputs: Any, tag: int = 0) -> Work:
        return self.recv(outputs, None, tag)

    # Running a call

    def _is_direct(self, opts: Any) -> bool:
        """Whether a call may skip the general path, which after a layer's work is out of cache."""
        is_waited_for = not getattr(opts, "asyncOp", True)
        return is_waited_for and not self._worker.unfinished and opts.timeout.days < 0

    def _moves_directly(self, call: Any, output: Tensor, source: Tensor, opts: Any) -> bool:
        """Make the call, and return True, if it needs neither the worker nor a copy."""
        if not (self._is_direct(opts) and (buffers := tensors.as_they_lie(output, source))):
            return False
        try:
            with self._worker.turn:
                call(*buffers, dtype=DTYPE_NAMES[source.dtype])
        except errors.FAILURES as error:
            raise self._for_torch(error) from None
        return True

    def _collective(self, opts: Any, *steps: _Step, results: list[Tensor] | None = None) -> Work:
        for step in steps:
            if step.has_shapes:
                arguments.check_shapes(step.written, step.read, self._group.rank)
        jobs = list(map(_prepare, steps))

        def run_all() -> None:
            for job in jobs:
                job()

        written = [tensor for step in steps for tensor in tensors.listed(step.written)]
        return self._start(opts, run_all, results or written)

    def _start(self, opts: Any, job: Callable[[], None], results: list[Tensor]) -> Work:
        if timeout := arguments.timeout_of(opts):
            job = functools.partial(self._within, timeout, job)
        job = functools.partial(self._guarded, job)
        if getattr(opts, "asyncOp", True):
            return Work(self._worker.submit(job), results, self._callbacks)
        self._worker.run(job)
        return self._done

    def _within(self, timeout: float, job: Callable[[], None]) -> None:
        usual, self._group.timeout = self._group.timeout, timeout
        try:
            job()
        finally:
            self._group.timeout = usual

    def _guarded(self, job: Callable[[], Any]) -> Any:
        try:
            return job()
        except errors.FAILURES as error:
            raise self._for_torch(error) from None

    def _for_torch(self, error: Exception) -> Exception:
        return errors.for_torch(error, self._global_ranks)

    # The group's life

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._worker.run(lambda: setattr(self._group, "timeout", timeout.total_seconds()))

    def shutdown(self) -> None:
        """Calls that have been made end first."""
        try:
            self._worker.stop()
        finally:
            self.abort()

    def abort(self) -> None:
        """Calls that have been made fail."""
        atexit.unregister(self._end_with_the_process)
        try:
            self._guarded(self._group.close)
        finally:
            self._worker.stop()
            self._callbacks.shutdown(wait=False)

    def _end_with_the_process(self) -> None:
        """A thread that is inside torch while the interpreter ends would abort the process."""
        if has_crashed():  # the peers may never make those calls
            self.abort()
        else:
            self.shutdown()

    # torch keeps the rest in C++ backends, of which this group has none.

    def getBackendName(self) -> str:  # noqa: N802
        return shmtransport_autoload.NAME

    def getGroupName(self) -> str:  # noqa: N802
        return str(self._name)

    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._name = name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    def setGroupDesc(self, description: str) -> None:  # noqa: N802
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [_CPU]

    def _get_backend(self, device: torch.device) -> Any:
        return self if torch.device(device).type == "cpu" else super()._get_backend(device)


def _prepare(step: _Step) -> Callable[[], None]:
    """Check the tensors now. Their values are read later, when earlier calls have written them."""
    written, read = tensors.settled(step.written), tensors.settled(step.read)
    dtype = DTYPE_NAMES[tensors.common_dtype(tensors.listed(written) + tensors.listed(read))]

    def job() -> None:
        staging = tensors.Staging(written, read)
        step.call(staging.written, staging.read, dtype)
        staging.write_back()

    return job


def _warn_if_slow(selection: GroupSelection, rank: int) -> None:
    """Rank 0 speaks for all, and says a thing once, however many subgroups it is true of."""
    slow = [route for route in selection if not route.transport.startswith(("shm", "local"))]
    if slow and rank == 0 and (cause := (slow[0].transport, slow[0].reason)) not in _warned_of:
        _warned_of.add(cause)
        _logger.warning(
            "shmtransport: %d of %d ranks share no memory with rank 0, which is slower. %s",
            len(slow),
            len(selection),
            slow[0],
        )


if shmtransport_autoload.NAME not in torch.distributed.Backend.backend_list:
    shmtransport_autoload.register()
