"""The backend under the rest of torch, on three ranks. Each check runs on all of them."""

import copy
import datetime
import pickle
import re
import threading
import weakref

import pytest
import torch
import torch._dynamo  # which DTensor and DDP would load in every rank
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from shmtransport import MismatchError
from support import CALL_TIMEOUT, wait_until
from support.torch_ranks import all_gather_single, job, reduce_scatter_single

SIZE = 3
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def values(tensor):
    return tensor.detach().resolve_conj().tolist()


def wait_for_rank_0(rank):
    if rank:
        dist.recv(torch.empty(1), 0, tag=99)


def release_the_others():
    for peer in range(1, SIZE):
        dist.send(torch.empty(1), peer, tag=99)


@check
def an_asynchronous_call_returns_before_the_other_ranks_call(rank):
    wait_for_rank_0(rank)
    tensor = torch.ones(4)
    work = dist.all_reduce(tensor, async_op=True)
    future = work.get_future().then(lambda done: done.value()[0] + 1)
    if rank == 0:
        assert not work.is_completed()
        with pytest.raises(TimeoutError):
            work.wait(datetime.timedelta(milliseconds=5))
        release_the_others()
    assert work.wait()
    assert work.is_completed()
    assert work.get_future().value()[0] is tensor
    assert values(future.wait()) == [4] * 4


@check
def a_call_keeps_its_tensor_while_it_runs_and_no_longer(rank):
    wait_for_rank_0(rank)
    tensor = torch.ones(4)
    reference = weakref.ref(tensor)
    dist.all_reduce(tensor, async_op=True).get_future()
    del tensor
    if rank == 0:
        assert reference() is not None
        release_the_others()
    wait_until(lambda: reference() is None)


@check
def later_calls_wait_for_earlier_ones(rank):
    wait_for_rank_0(rank)
    tensor = torch.ones(4, 2)[:, 0]
    works = [dist.all_reduce(tensor, async_op=True) for _ in range(5)]
    if rank == 0:
        threading.Timer(0.05, release_the_others).start()
    dist.all_reduce(torch.ones(7))
    assert all(work.is_completed() for work in works)
    assert values(tensor) == [3**5] * 4


@check
def a_callback_may_wait_for_another_call(rank):
    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    wait_for_rank_0(rank)
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
    if rank == 0:
        release_the_others()
    assert values(future.wait()) == [9]


@check
def a_mismatch_is_raised_by_every_kind_of_wait(rank):
    with pytest.raises(MismatchError, match="rank 2") as caught:
        dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank == 2 else torch.float32))
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), dist.DistBackendError)
    work = dist.all_reduce(torch.ones(1 + rank), async_op=True)
    future = work.get_future()
    with pytest.raises(MismatchError):
        work.wait()
    with pytest.raises(RuntimeError, match="disagree"):
        future.wait()
    assert not work.is_success()
    with pytest.raises(MismatchError):
        dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)


@check
def what_is_not_supported_raises(rank):
    unsupported = {
        "sparse_csr": torch.eye(2).to_sparse_csr(),
        "nested": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        "DTensor": distribute_tensor(torch.ones(3), init_device_mesh("cpu", (SIZE,))),
    }
    for word, tensor in unsupported.items():
        with pytest.raises(NotImplementedError, match=word):
            dist.all_reduce(tensor)
    with pytest.raises(NotImplementedError, match="PREMUL_SUM"):
        dist.all_reduce(torch.ones(2), dist._make_nccl_premul_sum(2.0))
    with pytest.raises(ValueError, match="complex"):
        dist.reduce(torch.ones(2, dtype=torch.complex64), 0, dist.ReduceOp.MAX)
    with pytest.raises((TypeError, ValueError), match="float32"):
        dist.all_reduce(torch.ones(2), dist.ReduceOp.BAND)
    with pytest.raises((TypeError, ValueError), match="float8"):
        dist.all_reduce(torch.ones(2).to(torch.float8_e5m2))


@check
def bad_shapes_raise(rank):
    with pytest.raises(ValueError, match="4 rows"):
        dist.all_to_all_single(torch.ones(4, 3), torch.ones(4, 3))
    with pytest.raises(ValueError, match=r"\[1, 2\] does not split"):
        dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 2], [1, 2])
    with pytest.raises(ValueError, match="one dtype"):
        all_gather_single(torch.ones(3), torch.ones(1, dtype=torch.int32))
    with pytest.raises(ValueError, match="split evenly"):
        all_gather_single(torch.ones(4, dtype=torch.int8), torch.ones(1, dtype=torch.int8))
    with pytest.raises(MismatchError):
        reduce_scatter_single(torch.ones(1), torch.ones(6))

    wide, talls = torch.ones(2, 3), [torch.ones(3, 2) for _ in range(SIZE)]
    for call in (
        lambda: dist.all_gather(talls, wide),
        lambda: dist.gather(wide, talls, rank),
        lambda: dist.scatter(wide, talls, rank),
        lambda: dist.reduce_scatter(wide, talls),
        lambda: dist.all_to_all(talls, [wide] * SIZE),
    ):
        with pytest.raises(ValueError, match=r"shape \((2, 3|3, 2)\), and takes one of shape"):
            call()
    uneven = [torch.empty(shape) for shape in [(2, 3), (3, 2), (1,)]]
    dist.all_gather(uneven, torch.full_like(uneven[rank], rank))
    assert [each.unique().tolist() for each in uneven] == [[0], [1], [2]]


@check
def unusual_tensors(rank):
    conjugate = torch.tensor([1 + 2j]).conj() if rank else torch.tensor([1 + 5j])
    dist.reduce(conjugate, 1)
    assert rank != 1 or values(conjugate) == [3 + 1j]

    with torch.inference_mode():
        column = torch.ones(2, 2)[:, 0]
        dist.all_reduce(column, async_op=True).wait()
    assert values(column) == [3, 3]

    tiny = torch.full((2,), rank).to(torch.float8_e4m3fn)
    dist.broadcast(tiny, 2)
    assert values(tiny.float()) == [2, 2]

    repeated = torch.ones(1).expand(3) if rank == 0 else torch.zeros(3)
    dist.broadcast(repeated, 0)
    assert values(repeated) == [1, 1, 1]


@check
def outputs_may_overlap_inputs(rank):
    rows = (10 * rank + torch.arange(3.0)).repeat_interleave(1 << 19)
    dist.all_to_all_single(rows, rows)
    assert torch.equal(rows, (rank + 10 * torch.arange(3.0)).repeat_interleave(1 << 19))

    whole = torch.full((3,), rank)
    all_gather_single(whole, whole[rank : rank + 1])
    assert values(whole) == [0, 1, 2]
    reduce_scatter_single(whole[:1], whole)
    assert whole[0] == 3 * rank


@check
def coalesced_calls(rank):
    tensors = [torch.ones(2), torch.full((1,), 2.0)]
    dist.all_reduce_coalesced(tensors)
    assert list(map(values, tensors)) == [[3, 3], [6]]

    by_rank = [[torch.empty(2), torch.empty(1)] for _ in range(SIZE)]
    dist.all_gather_coalesced(by_rank, [tensor + rank for tensor in tensors], async_op=True).wait()
    assert list(map(values, by_rank[2])) == [[5, 5], [8]]

    outputs = [torch.empty(1), torch.empty(2)]
    with dist._coalescing_manager(async_ops=True) as manager:
        for output in outputs:
            reduce_scatter_single(output, torch.arange(3.0 * len(output)))
    manager.wait()
    assert list(map(values, outputs)) == [[3 * rank], [6 * rank, 6 * rank + 3]]


@check
def the_groups_own_methods_take_bare_arguments(rank):
    group, tensor = dist.group.WORLD, torch.tensor([rank])
    group.allreduce(tensor, dist.ReduceOp.MAX).wait()
    assert values(tensor) == [2]
    tensor += rank
    group.broadcast(tensor, root=1).wait()
    assert values(tensor) == [3]
    parts = [torch.tensor([0]) for _ in range(SIZE)]
    group.allgather(parts, tensor + rank).wait()
    assert list(map(values, parts)) == [[3], [4], [5]]

    limit = datetime.timedelta(seconds=CALL_TIMEOUT)
    group.allreduce(tensor := torch.tensor([rank]), dist.ReduceOp.MAX, limit).wait()
    group.reduce(tensor, 1, dist.ReduceOp.PRODUCT, limit).wait()
    group.broadcast(tensor, 1, limit).wait()
    group.gather(parts if rank == 2 else [], tensor + rank, 2, limit).wait()
    group.scatter(tensor, parts if rank == 2 else [], 2, limit).wait()
    group.allgather(parts, tensor, timeout=limit).wait()
    group.reduce_scatter(tensor, parts, dist.ReduceOp.MIN, limit).wait()
    group.alltoall_base(swapped := torch.arange(3), tensor.repeat(3), [], [], timeout=limit).wait()
    assert group.barrier(timeout=limit).wait()
    assert values(swapped) == [8, 9, 10]


@check
def every_collective_of_this_torch_is_overridden(rank):
    """torch's own version of a method would look for a backend in C++, and raise."""
    words = "gather|scatter|reduce|to_?all|broadcast|barrier|send|recv|split"
    names = {name for name in dir(dist.ProcessGroup) if re.search(words, name)}
    assert "allreduce" in names
    ours = [each for each in type(dist.group.WORLD).__mro__ if "shmtransport" in each.__module__]
    assert names.difference(*map(vars, ours)) == {"__reduce__", "__reduce_ex__"}


@check
def gathering_into_one_tensor(rank):
    for is_async in (False, True):
        whole, mine = torch.zeros(SIZE, 2, 2)[..., 0], torch.full((2,), rank + 1.0)
        if hasattr(dist, "gather_single"):
            work = dist.gather_single(mine, whole if rank == 1 else None, 1, async_op=is_async)
        else:
            work = dist.group.WORLD.gather_single(whole, mine, 1)
        if work:
            work.wait()
        assert values(whole) == ([[1, 1], [2, 2], [3, 3]] if rank == 1 else [[0, 0]] * SIZE)


@check
def a_split_keeps_the_order_of_its_ranks(rank):
    if torch.__version__ >= "2.15":  # before, torch splits only a group that is bound to a GPU
        group = dist.split_group(split_ranks=[[2, 0]])
    else:
        group = dist.group.WORLD.split_group([2, 0])
    if rank == 1:
        assert group in (None, dist.GroupMember.NON_GROUP_MEMBER)
        return
    group.allgather(parts := list(torch.zeros(2, 1)), torch.full((1,), float(rank))).wait()
    assert list(map(values, parts)) == [[2], [0]]
    assert group.options._timeout > datetime.timedelta(0)
    with pytest.raises(MismatchError, match=r"global ranks \[2, 0\]"):
        group.allreduce(torch.ones(1 + rank)).wait()


@check
def the_group_has_a_backends_attributes(rank):
    bound = {"device_id": torch.device("cpu", 0)} if torch.__version__ >= "2.15" else {}
    group = dist.new_group(timeout=datetime.timedelta(hours=1), **bound)
    assert group._get_backend(torch.device("cpu")).options._timeout == datetime.timedelta(hours=1)
    assert not any(getattr(group, name) for name in dir(dist.ProcessGroup) if "supports_" in name)
    if torch.__version__ >= "2.14":  # before, torch keeps it for Gloo
        dist.monitored_barrier(group, wait_all_ranks=True)
    assert dist.barrier(group, async_op=True).get_future_result().wait() == 0
    assert group.allreduce(torch.ones(1 + rank)).get_future_result().wait() == 2
    with pytest.raises(NotImplementedError, match="merged"):
        group.merge_remote_group(dist.HashStore(), SIZE)
    dist.destroy_process_group(group)


@check
def tags_and_any_source(rank):
    if rank:
        for tag in (1, 2):
            dist.send(torch.tensor([rank, tag]), 0, tag=tag)
        return
    column = torch.zeros(2, 2, dtype=torch.int64)[:, 1]
    senders = set()
    for _ in range(SIZE - 1):
        senders.add(source := dist.recv(column, tag=2))
        assert values(column) == [source, 2]
    for source in senders:
        dist.irecv(column, source, tag=1).wait()
        assert values(column) == [source, 1]
    assert senders == {1, 2}


@check
def a_ring_of_large_batched_transfers(rank):
    received = torch.empty(1 << 20)
    works = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, torch.full((1 << 20,), float(rank)), (rank + 1) % SIZE),
            dist.P2POp(dist.irecv, received, (rank - 1) % SIZE),
        ]
    )
    assert all(work.wait() for work in works)
    assert received.unique().tolist() == [(rank - 1) % SIZE]


@check
def objects(rank):
    gathered = [None] * SIZE
    dist.all_gather_object(gathered, "x" * rank)
    assert gathered == ["", "x", "xx"]
    slot = [{"rank": rank}]
    dist.broadcast_object_list(slot, 2)
    assert slot == [{"rank": 2}]
    dist.scatter_object_list(slot, gathered, 1)
    assert slot == ["x" * rank]
    dist.gather_object(-rank, gathered if rank == 0 else None)
    assert rank or gathered == [0, -1, -2]


@check
def a_subgroup_translates_ranks(rank):
    group = dist.new_group([1, 2])
    if rank:
        tensor = torch.tensor([rank])
        dist.broadcast(tensor, 2, group)
        assert (values(tensor), dist.get_backend(group), group.name()) == ([2], "shm", "shm")
        with pytest.raises(MismatchError, match=r"global ranks \[1, 2\]"):
            dist.all_reduce(torch.ones(rank), group=group)
        dist.destroy_process_group(group)


@check
def functional_collectives_and_dtensors(rank):
    mesh = init_device_mesh("cpu", (SIZE, 1), mesh_dim_names=("wide", "narrow"))
    group, rows = mesh.get_group("wide"), torch.arange(3.0) + rank
    total = functional.all_reduce(rows, "sum", group)
    dist.all_reduce(total)  # still torch's wrapper
    assert values(total) == [9, 18, 27]
    assert values(functional.reduce_scatter_tensor(rows, "max", 0, group)) == [rank + 2]
    assert values(functional.all_to_all_single(rows, None, None, group)) == values(rows)

    matrix = torch.arange(49.0).view(7, 7)
    left = distribute_tensor(matrix, mesh, [Shard(1), Replicate()])
    right = distribute_tensor(matrix, mesh, [Shard(0), Replicate()])
    assert torch.equal((left @ right).full_tensor(), matrix @ matrix)
    assert torch.equal(left.full_tensor(), matrix)


@check
def ddp_averages_gradients(rank):
    for hook in (None, default_hooks.allreduce_hook):
        torch.manual_seed(rank)
        model = DistributedDataParallel(torch.nn.Linear(4, 2), find_unused_parameters=bool(hook))
        if hook:
            model.register_comm_hook(None, hook)
        alone = copy.deepcopy(model.module)
        batch = torch.arange(12.0).view(3, 4)
        for _ in range(3):
            model(batch[rank]).square().sum().backward()
            (alone(batch).square().sum() / SIZE).backward()
        torch.testing.assert_close(model.module.weight.grad, alone.weight.grad)


@check
def ddp_raises_when_its_reduction_fails(rank):
    group = dist.new_group()
    model = DistributedDataParallel(torch.nn.Linear(4, 2), process_group=group)
    loss = model(torch.ones(4)).sum()
    with pytest.raises(RuntimeError, match="disagree"):
        loss.backward() if rank else dist.barrier(group)
    dist.destroy_process_group(group)


@check
def arguments_that_the_backend_cannot_take_are_refused(rank):
    group, one = dist.group.WORLD, torch.ones(1)
    with pytest.raises(ValueError, match="one tensor a rank, not 2"):
        group.broadcast([one, one])
    with pytest.raises(ValueError, match="one list of tensors, not 2"):
        group.allgather([[one] * SIZE] * 2, [one])
    with pytest.raises(ValueError, match="no dimensions"):
        dist.all_to_all_single(one[0], one[0])
    with pytest.raises(TypeError, match="no pg_options"):
        type(group)(None, object())


@check
def destroying_a_group_ends_its_calls_first(rank):
    group, tensor = dist.new_group(), torch.ones(1)
    wait_for_rank_0(rank)
    dist.all_reduce(tensor, group=group, async_op=True)
    never = dist.irecv(torch.empty(1), (rank + 1) % SIZE, group)
    if rank == 0:
        threading.Timer(0.05, release_the_others).start()
    dist.destroy_process_group(group)
    assert values(tensor) == [3]
    wait_until(never.is_completed)
    with pytest.raises(RuntimeError, match="closed"):
        never.wait()


@pytest.fixture(scope="module")
def ranks():
    with job(SIZE) as ranks:
        yield ranks


@pytest.mark.parametrize("function", CHECKS)
def test_on_every_rank(ranks, function):
    ranks.run(function)
