"""The same programs on both backends: the profiler, DDP's hooks, and unusual tensors."""

import contextlib
import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel

from shmtransport import MismatchError
from support.torch_ranks import all_gather_single, job, reduce_scatter_single

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
groups = {}


def add_groups(_):
    groups.update(shm=dist.group.WORLD, gloo=dist.new_group(backend="gloo"))


@pytest.fixture(scope="module")
def ranks():
    with job(2) as ranks:
        ranks.run(add_groups)
        yield ranks


def on_both(rank, program, *arguments):
    """Run the program on each backend, and return the result, which must be the same."""
    ours, gloos = (program(rank, group, *arguments) for group in groups.values())
    assert ours == gloos
    return ours


def make_every_call(rank, group, is_async=False, device="cpu"):
    def new(length=2):
        return torch.ones(length, device=device)

    how = {"group": group, "async_op": is_async}
    send, recv = (dist.isend, dist.irecv) if is_async else (dist.send, dist.recv)
    results = [
        dist.all_reduce(new(3), **how),
        dist.reduce(new(), 0, **how),
        dist.broadcast(new(), 0, **how),
        dist.all_gather([new(), new()], new(), **how),
        all_gather_single(new(10), new(5), **how),
        dist.gather(new(), None if rank else [new(), new()], 0, **how),
        dist.scatter(new(), None if rank else [new(), new()], 0, **how),
        dist.all_to_all_single(new(6), new(6), **how),
        send(new(7), 0, group) if rank else recv(new(7), 1, group),
    ]
    if is_async:
        for work in results:
            work.wait()


def events_of(profile):
    """Return the backend's events, without its name."""
    names = [(each.name.partition(":"), each.input_shapes) for each in profile.events()]
    return sorted((call, shapes) for (backend, _, call), shapes in names if backend in groups)


def profile_calls(rank, group, is_async):
    with torch.profiler.profile(record_shapes=True) as profile:
        make_every_call(rank, group, is_async)
        dist.all_reduce_coalesced([torch.ones(1), torch.ones(4)], group=group)
        dist.all_reduce(torch.eye(2).to_sparse(), group=group)
        dist.barrier(group)
        dist.send(torch.ones(8), 0, group) if rank else dist.recv(torch.ones(8), group=group)
    return [each for each in events_of(profile) if not (rank and each[0] == "scatter")]


@pytest.mark.parametrize("is_async", [False, True])
def test_the_profiler_lists_the_same_calls_and_shapes(ranks, is_async):
    first, second = ranks.run(on_both, profile_calls, is_async)
    assert (len(first), len(second)) == (13, 12)
    assert ("recvAnySource", [[8]]) in first


def profile_callbacks(rank, group):
    def reduce_again(size):
        return dist.all_reduce(torch.ones(size), group=group, async_op=True)

    other = groups["shm" if group is groups["gloo"] else "gloo"]
    with torch.profiler.profile(record_shapes=True) as profile:
        if rank:  # so that rank 0 adds its callback to a future that is not complete
            dist.barrier(other)
        first = reduce_again(1).get_future()
        second = first.then(lambda _: reduce_again(2))
        if not rank:
            dist.barrier(other)
        second.wait().wait()
        first.then(lambda _: reduce_again(3)).wait().wait()
        dist.barrier(group)
        dist.barrier(other)
    return [] if rank else [shapes for name, shapes in events_of(profile) if name == "all_reduce"]


def test_the_profiler_lists_a_callbacks_call_only_if_its_future_was_complete(ranks):
    assert ranks.run(on_both, profile_callbacks)[0] == [[[1]], [[3]]]


def profile_late_calls(rank, path):
    """Rank 1 joins two calls only after a marker."""
    if rank:
        dist.barrier(groups["gloo"])
        dist.all_reduce(torch.ones(1))
        dist.send(torch.ones(1), 0)
        reduce_scatter_single(torch.ones(1), torch.ones(2))
        with pytest.raises(MismatchError):
            dist.broadcast(torch.ones(2), 0)
        return
    with torch.profiler.profile() as profile:
        works = [dist.all_reduce(torch.ones(1), async_op=True), dist.irecv(torch.ones(1), 1)]
        with torch.profiler.record_function("marker"):
            pass
        dist.barrier(groups["gloo"])
        assert works[0].get_future().wait()[0].item() == 2
        works[1].wait()
        reduce_scatter_single(torch.ones(1), torch.ones(2))
        with pytest.raises(MismatchError):
            dist.broadcast(torch.ones(1), 0)
    profile.export_chrome_trace(str(path))


def test_an_event_lasts_until_its_call_ends(ranks, tmp_path):
    ranks.run(profile_late_calls, tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = {
        each["name"]: (each["ts"], each["ts"] + each["dur"]) for each in trace if "dur" in each
    }
    for start, end in (spans["shm:all_reduce"], spans["shm:recv"]):
        assert start < spans["marker"][0] < end < spans["shm:reduce_scatter"][0]
    assert spans["shm:reduce_scatter"][1] < spans["shm:broadcast"][0]


def train(rank, group, hook=None, is_sparse=False, dtype=torch.float32):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Embedding(9, 4, sparse=is_sparse), nn.Linear(4, 2)).to(dtype)
    model = DistributedDataParallel(layers, process_group=group)
    if hook:
        model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with torch.profiler.profile() if is_sparse else contextlib.nullcontext():
        for step in range(4):
            optimizer.zero_grad()
            model(torch.tensor([step, 8, 8] + [5] * rank)).pow(2).mean().backward()
            optimizer.step()
        dist.barrier(group)  # so that Gloo has ended its events when the profiler stops
    assert layers[0].weight.grad.is_sparse == is_sparse
    return [each.tolist() for each in model.parameters()]


@pytest.mark.parametrize(
    "arguments", [["ALLREDUCE"], ["FP16_COMPRESS"], [None, True], [None, False, torch.float16]]
)
def test_ddp_learns_the_same_weights(ranks, arguments):
    first, second = ranks.run(on_both, train, *arguments)
    assert first == second


def fail_under_a_built_in_hook(rank):
    model = DistributedDataParallel(nn.Linear(2, 2))
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    with pytest.raises(RuntimeError, match="disagree"):
        dist.barrier() if rank else model(torch.ones(2)).sum().backward()


def test_a_failure_reaches_ddp_through_a_built_in_hook(ranks):
    ranks.run(fail_under_a_built_in_hook)


def sum_sparse(rank, group, counts, dense_shape, dtype, is_async):
    generator = torch.Generator().manual_seed(rank)
    indices = torch.randint(3, (2, counts[rank]), generator=generator)
    values = torch.randn(counts[rank], *dense_shape, generator=generator).mul(9).to(dtype)
    tensor = torch.sparse_coo_tensor(indices, values, (3, 3, *dense_shape), check_invariants=True)
    if work := dist.all_reduce(tensor, group=group, async_op=is_async):
        assert work.get_future().wait()[0].is_sparse
    return tensor.indices().tolist(), tensor.values().tolist(), tensor.dtype


@pytest.mark.parametrize("counts", [(20, 3), (0, 2), (0, 0)])
@pytest.mark.parametrize("dense_shape", [(), (2, 3)])
@pytest.mark.parametrize(("dtype", "is_async"), [(torch.float32, True), (torch.int64, False)])
def test_sparse_tensors_have_the_same_sum(ranks, counts, dense_shape, dtype, is_async):
    first, second = ranks.run(on_both, sum_sparse, counts, dense_shape, dtype, is_async)
    assert first == second


def unusual_sparse_tensors(rank):
    own = torch.eye(2).to_sparse()
    others = [torch.eye(3).to_sparse(), own.double(), torch.eye(2).to_sparse(1), torch.eye(2)]
    for other in others:
        with pytest.raises(MismatchError, match="sparse all_reduce"):
            dist.all_reduce(other if rank else own)
    with pytest.raises(NotImplementedError, match=r"only with ReduceOp\.SUM"):
        dist.all_reduce(own, dist.ReduceOp.MAX)
    with pytest.raises(NotImplementedError, match="sparse_coo in this call"):
        dist.broadcast(own, 0)
    # torch 2.9 has no real view of a sparse tensor, and so refuses it before the backend can.
    refusal = "view_as_real" if torch.__version__ < "2.10" else "complex sparse"
    with pytest.raises(NotImplementedError, match=refusal):
        dist.all_reduce(own.cfloat())
    with torch.inference_mode():
        inferred = own.clone()
    for tensor in (inferred, own.clone().requires_grad_(), own.bfloat16()):
        dist.all_reduce(tensor)
        assert tensor.detach().values().tolist() == [2, 2]


def test_sparse_tensors_are_summed_or_refused(ranks):
    ranks.run(unusual_sparse_tensors)


def simulate(rank, group, device, is_async):
    with FakeTensorMode() if device == "cpu" else contextlib.nullcontext():
        make_every_call(rank, group, is_async, device)
        if device == "cpu":
            dist.barrier(group)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Gloo is known to take them from 2.13 on")
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_call_on_fake_or_meta_tensors_needs_no_other_rank(ranks, device, is_async, rank):
    ranks.run(on_both, simulate, device, is_async, on=[rank])


def refusals(_):
    real = torch.ones(2)
    with FakeTensorMode(), pytest.raises(NotImplementedError, match="real tensors"):
        dist.all_reduce(real)
    with pytest.raises(NotImplementedError, match="on meta"):
        all_gather_single(torch.ones(4), real.to("meta"))
    for mode, pre_dispatch in (("real", False), ("fake", False), ("fake", True)):
        trace = make_fx(lambda it: dist.broadcast(it, 0), None, mode, pre_dispatch=pre_dispatch)
        with pytest.raises(NotImplementedError, match="into a graph"):
            trace(real)


def test_a_call_is_never_silently_left_out(ranks):
    ranks.run(refusals, on=[0])
