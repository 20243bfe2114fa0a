"""The backend's arguments, tensors, handles and bridge, without other ranks."""

import contextlib
import pickle
import threading
import types
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllreduceOptions, BroadcastOptions

from shmtransport import ClosedError, PeerDiedError
from shmtransport._group.collectives.shm import Workspace
from shmtransport._group.stats import Route
from shmtransport._os import tasks
from shmtransport._os.tasks import Task, Worker
from shmtransport._tensors import is_allocated
from shmtransport.pytorch._backend import arguments, errors, gloo, process_group, steps, tensors
from shmtransport.pytorch._backend.operations import Operations
from shmtransport.pytorch._backend.scheduler import Scheduler
from shmtransport.pytorch._backend.steps import Step
from shmtransport.pytorch._backend.work import (
    CompletedWork,
    DeferredWork,
    GroupContext,
    RecvWork,
    Work,
)
from support import in_thread
from support.fakes import HeldThreads

ONE, TWO, SECOND = torch.ones(1), torch.ones(2), timedelta(seconds=1)


@pytest.fixture(autouse=True)
def at_exit(monkeypatch):
    monkeypatch.setattr(errors, "atexit", registered := mock.Mock())
    return registered


def options(kind=AllreduceOptions, **fields):
    made = kind()
    for name, value in ({"asyncOp": False} | fields).items():
        setattr(made, name, value)
    return made


def test_arguments_come_bare_or_in_lists_and_options():
    assert arguments.single(ONE) is arguments.single([ONE]) is ONE
    assert [arguments.by_rank(each) for each in ([], [[]], [ONE], [[ONE]])] == [
        None,
        None,
        [ONE],
        [ONE],
    ]
    roots = [(None, None), (2, None), (options(BroadcastOptions, rootRank=3), None), (2, 0)]
    assert [arguments.root_of(*each) for each in roots] == [0, 2, 3, 0]
    largest = dist.ReduceOp.MAX
    ops = [
        (None, None),
        (options(reduceOp=largest), None),
        (dist.ReduceOp(largest), None),
        (1, largest),
    ]
    assert [arguments.op_of(*each, [ONE]) for each in ops] == ["sum", "max", "max", "max"]
    timeouts = [None, options(), 0 * SECOND, SECOND / 2, options(timeout=SECOND)]
    assert list(map(arguments.timeout_of, timeouts)) == [None, None, None, 0.5, 1]
    assert arguments.split(TWO, [], 2) is TWO
    assert [len(part) for part in arguments.split(TWO, [0, 2], 2)] == [0, 2]
    assert not arguments.is_blocking()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("single([ONE, ONE])", "one tensor a rank, not 2"),
        ("single([])", "not 0"),
        ("by_rank([[ONE], [ONE]])", "one list of tensors"),
        ("op_of(None, dist.ReduceOp.MAX, [ONE, ONE * 1j])", "complex"),
        ("split(ONE[0], [], 1)", "no dimensions"),
        ("split(ONE, [], 2)", "do not split evenly"),
        ("split(TWO, [2], 2)", "does not split"),
        ("split(TWO, [1, 0], 2)", "does not split"),
        ("split(TWO, [3, -1], 2)", "does not split"),
        (
            "check_shapes([TWO, ONE], ONE[None], 1)",
            r"shape \(1, 1\), and takes one of shape \(1,\)",
        ),
        ("check_shapes(TWO, [TWO[None]], 0)", "gives itself"),
    ],
)
def test_a_bad_argument_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        eval(f"arguments.{call}")


@pytest.mark.parametrize(
    "operands",
    [
        "TWO, TWO[None], 0",
        "[TWO], None, 0",
        "None, [TWO], 0",
        "[TWO], [TWO, TWO], 1",
        "[TWO], ONE, 0",
        "[TWO[:0]], TWO[:0, None], 0",
    ],
)
def test_shapes_that_are_not_known_to_be_wrong_pass(operands):
    assert eval(f"arguments.check_shapes({operands})") is None


def cut_short(tensor, missing_bytes):
    tensor.untyped_storage().resize_(tensor.untyped_storage().nbytes() - missing_bytes)
    return tensor


@pytest.mark.parametrize(
    "make", ["torch.ones(9)[2:]", "torch.ones(3, 5)[1:, ::2]", "torch.ones(2, 3).T"]
)
def test_a_tensor_needs_its_last_byte(make):
    assert is_allocated(eval(make))
    assert not is_allocated(cut_short(eval(make), 1))
    assert tensors.memory_view(cut_short(eval(make), 1)) is None
    assert is_allocated(cut_short(torch.ones(2, 2), 16)[:0].T)


def test_only_plain_memory_takes_the_direct_path():
    assert tensors.memory_view(TWO[1:]) == ONE.numpy().tobytes()
    assert tensors.memory_view(cut_short(torch.ones(1), 4)) is None
    for tensor in (
        torch.nn.Parameter(ONE),
        ONE * 1j,
        ONE.to("meta"),
        ONE.to_sparse(),
        torch.ones(4)[::2],
        torch._neg_view(ONE),
    ):
        assert tensors.memory_view(tensor) is None


@pytest.mark.parametrize(("start", "overlaps"), [(1, False), (2, True), (5, True), (6, False)])
def test_an_input_is_copied_only_if_an_output_overlaps_it(start, overlaps):
    memory = torch.arange(9, dtype=torch.int8)
    output, source = memory[4:6], memory[start : start + 3]
    assert (tensors.disjoint_views(output, source) is None) == overlaps
    assert tensors.disjoint_views(output, source.view(torch.uint8)) is None
    staging = tensors.Staging([ONE, output], source)
    memory.fill_(-1)
    assert bytes(staging.read) == (bytes(range(start, start + 3)) if overlaps else b"\xff" * 3)
    assert bytes(staging.written[1]) == b"\xff" * 2


def test_a_staging_keeps_its_memory_and_changes_no_output_early():
    output, source = torch.zeros(1, dtype=torch.int8), torch.ones(4)[::2]
    kept = [weakref.ref(output), weakref.ref(source)]
    staging = tensors.Staging(output, source, copy_outputs=True)
    del output, source
    staging.written[0] = 7
    assert (kept[0]().item(), kept[1]() is None, len(staging._keep_alive)) == (0, False, 4)
    version = kept[0]()._version
    staging.write_back()
    assert (kept[0]().item(), kept[0]()._version) == (7, version + 1)
    tensors.begin_write([torch.ones(2, 2).as_strided((1, 2), (0, 2))])
    with pytest.raises(NotImplementedError, match="expanded"):
        tensors.begin_write([ONE.expand(2)])


def test_a_coalesced_call_is_compared_by_its_largest_operands():
    def label(*pairs):
        steps.prepare(
            group := mock.Mock(rank=0), [Step(mock.Mock(), *each) for each in pairs], "it"
        )()
        return group._agree.call_args and group._agree.call_args.args[0]

    one, two = ONE.clone(), TWO.clone()
    assert label((one, TWO)) is None
    assert (
        label((one, TWO), (one, ONE))
        == label((two, ONE), (one, ONE))
        != label((one, ONE), (one, ONE))
    )
    assert label().startswith("it of 0 tensors")


def test_an_error_is_also_torchs_names_its_subgroup_and_delays_the_exit(at_exit, fake_time):
    plain = errors.as_backend_error(TimeoutError("late"), [0, 1])
    assert (str(plain), at_exit.mock_calls) == ("late", [])
    error = pickle.loads(pickle.dumps(errors.as_backend_error(PeerDiedError("died"), [0, 2])))
    assert isinstance(error, PeerDiedError)
    assert isinstance(error, dist.DistBackendError)
    assert str(error).endswith("global ranks [0, 2])")
    assert [name for name, *_ in at_exit.mock_calls] == ["unregister", "register"]
    sleep, deadline = at_exit.register.call_args.args
    sleep(deadline)
    assert fake_time.sleeps == [1]


@pytest.fixture
def context():
    return GroupContext(mock.Mock(**{"submit.side_effect": lambda call, value: call(value)}), [])


@pytest.mark.parametrize(("error", "code"), [(None, 0), (TimeoutError(), 1), (KeyError(), 2)])
@pytest.mark.parametrize("is_ending", [False, True])
def test_a_handle_follows_its_task(context, fake_time, error, code, is_ending):
    work = Work([ONE], context, task := Task())
    future, outcome = work.get_future(), work.get_future_result()
    with pytest.raises(dist.DistBackendError, match="still running"):
        work.wait(2 * SECOND)
    assert (work.is_completed(), work.is_success(), work.exception()) == (False, True, None)
    assert (work.get_future(), future.done(), fake_time.elapsed) == (future, False, 2)
    if is_ending:
        context.callbacks.submit.side_effect = RuntimeError
    task.fail(error) if error else task.run(object)
    assert (work.is_completed(), work.is_success(), outcome.value()) == (True, not error, code)
    assert isinstance(work.exception(), dist.DistBackendError) == (code == 1)
    if error:
        with pytest.raises(type(error)):
            work.result()
        with pytest.raises(RuntimeError, match=type(error).__name__):
            future.wait()
    else:
        work._future = mock.Mock()
        assert (work.wait(), work.result(), future.value()) == (True, [ONE], [ONE])
        work._future.wait.assert_called()


def test_a_finished_or_a_deferred_call_needs_no_thread(context):
    assert CompletedWork([], context).wait() is True
    assert CompletedWork([ONE], context).get_future().value() == [ONE]
    deferred = DeferredWork(mock.Mock(side_effect=[3, ClosedError]), context)
    assert (deferred.wait(), deferred._source_rank(), deferred.is_completed()) == (True, 3, True)
    with pytest.raises(dist.DistBackendError):
        deferred.wait()
    context.callbacks.submit.assert_not_called()


def test_only_the_groups_timeout_or_a_dropped_handle_cancels_a_receive(context, fake_time):
    receive = mock.Mock(timeout_error=lambda: TimeoutError("no message"))
    take, work = receive.post(), RecvWork([], context, receive, 5)
    with pytest.raises(TimeoutError, match="still running"):
        work.wait(SECOND)
    with pytest.raises(TimeoutError, match="no message"):
        work.wait()
    assert (fake_time.elapsed, take.call_count) == (6, 1)

    work = RecvWork([], context, receive, 5)
    fake_time.on_sleep = lambda: work._task.run(lambda: 2)
    assert (work.source_rank(), work.wait(), take.call_count) == (2, True, 1)

    def interrupt():
        raise KeyboardInterrupt

    fake_time.on_sleep, work = interrupt, RecvWork([], context, receive, 5)
    with contextlib.suppress(KeyboardInterrupt):
        work.wait()
        pytest.fail("it returned")
    assert take.call_count == 1
    work = None
    assert take.call_count == 2


@pytest.fixture
def held(monkeypatch, fake_time):
    return HeldThreads(monkeypatch, tasks)


@pytest.fixture
def group(held):
    group = mock.Mock(rank=1, size=2, timeout=9, _run=lambda job: job())
    group._state.configure_mock(worker=Worker(), timeout=9)
    return group


@pytest.mark.parametrize(
    ("error", "abandons"),
    [(PeerDiedError, 0), (ValueError, 0), (KeyboardInterrupt, 1), (MemoryError, 1)],
)
def test_only_an_unexpected_error_of_an_inline_call_ends_the_group(group, context, error, abandons):
    with pytest.raises(error):
        Scheduler(group, context).start(options(timeout=SECOND), mock.Mock(side_effect=error), [])
    assert group._collectives.abandon.call_count == abandons
    assert [call.args for call in group._state.set_collective_timeout.mock_calls] == [(1,), (9,)]


def test_a_synchronous_call_waits_behind_queued_ones_and_raises_its_error(
    group, context, held, fake_time
):
    scheduler, order = Scheduler(group, context), []
    directs = [options(), options(asyncOp=True), options(timeout=SECOND), None]
    assert list(map(scheduler.is_direct, directs)) == [True, False, False, False]
    first = scheduler.start(None, lambda: order.append(1), [])
    assert (first.is_completed(), scheduler.is_direct(options())) == (False, False)
    fake_time.on_sleep = held.run_all
    assert scheduler.start(options(), lambda: order.append(2), [ONE]).result() == [ONE]
    scheduler.start(None, lambda: order.append(group.timeout), [])
    with pytest.raises(dist.DistBackendError):
        scheduler.start(options(), mock.Mock(side_effect=ClosedError), [])
    scheduler.start(None, lambda: order.append(group.timeout), [])
    scheduler.set_timeout(3)
    assert (order, group.timeout) == ([1, 2, 9, 9], 3)


@pytest.mark.parametrize("has_begun", [False, True])
def test_ctrl_c_withdraws_a_queued_call_or_else_ends_the_group(
    group, context, held, fake_time, has_begun
):
    def interrupt():
        fake_time.on_sleep = object
        if has_begun:
            held.run_all()
        raise KeyboardInterrupt

    scheduler, job = Scheduler(group, context), mock.Mock()
    scheduler.start(None, object, [])
    fake_time.on_sleep = interrupt
    with pytest.raises(KeyboardInterrupt):
        scheduler.start(options(), job, [])
    held.run_all()
    assert (job.called, group._collectives.abandon.called) == (has_begun, has_begun)


@pytest.mark.parametrize(
    ("call", "results"),
    [
        ("allreduce([a], None, SECOND)", "a"),
        ("reduce([a], 0, None, SECOND)", "a"),
        ("reduce_scatter([a], [[b, b]], None, SECOND)", "a"),
        ("broadcast([a], 1, SECOND)", "a"),
        ("allgather([[a, b]], [b], None, SECOND)", "ab"),
        ("gather([[a, b]], [b], 1, SECOND)", "ab"),
        ("scatter([a], [[b, b]], 1, SECOND)", "a"),
        ("all_to_all_single(a, b, [1, 1], [2, 0], None, SECOND)", "a"),
        ("barrier(None, SECOND)", ""),
    ],
)
def test_a_bare_timeout_reaches_the_call_whose_handle_has_its_tensors(
    group, context, held, call, results
):
    names = {
        "a": torch.ones(2),
        "b": torch.zeros(2),
        "SECOND": SECOND,
        "it": Operations(group, context),
    }
    work = eval(f"it.{call}", names)
    held.run_all()
    assert list(map(id, work.result())) == [id(names[name]) for name in results]
    group._state.set_collective_timeout.assert_any_call(1)


def test_a_plain_synchronous_call_is_not_staged(group, context):
    operations, a, b = Operations(group, context), torch.ones(2), torch.ones(2)
    from_torch = types.FunctionType(
        (lambda call, *rest: call(*rest)).__code__, vars(dist.distributed_c10d)
    )
    with mock.patch.object(steps, "Staging") as staging:
        assert operations.allreduce([a], options()).result() == [a]
        assert from_torch(operations.allreduce, [a], options()) is operations._done
        assert operations.all_gather_single(a, ONE, options()).result() == [a]
        assert operations.all_to_all_single(a, b, [], [], options()).result() == [a]
    assert (staging.called, a._version) == (False, 4)
    operations.monitored_barrier(0 * SECOND)
    assert group._state.set_collective_timeout.mock_calls[0].args == (0.001,)
    group.barrier.assert_called_once()


@pytest.mark.parametrize(
    ("size", "cpus", "are_calling", "waits"),
    [
        (4, 8, True, 0.0005),
        (4, 8, False, 0.0005),
        (1 << 20, 2, True, 0.0005),
        ((1 << 20) + 4, 2, True, None),
        (2 << 20, 1.5, True, 0.001),
        (16 << 20, 1, True, 0.005),
    ],
)
def test_an_asynchronous_sum_runs_inline_only_if_all_ranks_are_there(
    group, context, held, size, cpus, are_calling, waits
):
    group._collectives = workspace = mock.Mock(Workspace, cpus=cpus)
    workspace.await_callers.return_value = are_calling
    tensor = torch.empty(size // 4)
    work = Operations(group, context).allreduce([tensor], options(asyncOp=True))
    is_inline = bool(waits and are_calling)
    assert (work.is_completed(), workspace.reduce.called, not held) == (is_inline,) * 3
    assert [call.args[0] for call in workspace.await_callers.mock_calls] == [waits] * bool(waits)
    held.run_all()
    assert work.result()[0] is tensor


def test_an_asynchronous_sum_holds_the_turn_and_never_waits_for_it(group, context, held):
    def call_from_another_thread(_):
        workspace.await_callers.side_effect = None
        with in_thread(lambda: works.append(call())):
            pass
        return True

    def call():
        return operations.allreduce([torch.ones(1)], options(asyncOp=True))

    group._collectives = workspace = mock.Mock(Workspace, cpus=1)
    workspace.await_callers.side_effect = call_from_another_thread
    operations, works = Operations(group, context), []
    assert (call().is_completed(), works[0].is_completed()) == (True, False)
    assert (workspace.await_callers.call_count, group._state.worker.turn._is_owned()) == (1, False)
    held.run_all()
    assert works[0].is_completed()


def test_a_sum_that_will_be_refused_is_not_promised_to_the_other_ranks(group, context, held):
    group._collectives = workspace = mock.Mock(Workspace, cpus=1)
    tensor = torch.empty(1, dtype=torch.float8_e5m2)
    Operations(group, context).allreduce([tensor], options(asyncOp=True))
    workspace.await_callers.assert_not_called()


def test_an_asynchronous_sum_that_ran_inline_raises_only_through_its_handle(group, context):
    group._collectives = workspace = mock.Mock(Workspace, cpus=1)
    workspace.reduce.side_effect = PeerDiedError("rank 0 died")
    work = Operations(group, context).allreduce([torch.ones(1)], options(asyncOp=True))
    for wait in (work.wait, work.get_future().wait):
        with pytest.raises(RuntimeError, match="rank 0 died"):
            wait()


@pytest.mark.parametrize("step", ["await_callers", "reduce", "allreduce_coalesced"])
def test_ctrl_c_ends_the_group_once_a_sum_is_promised_to_the_other_ranks(group, context, step):
    group._collectives = workspace = mock.Mock(Workspace, cpus=1)
    workspace.await_callers.return_value = step == "reduce"
    operations = Operations(group, context)
    owner = workspace if hasattr(workspace, step) else operations
    setattr(owner, step, mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        operations.allreduce([torch.ones(1)], options(asyncOp=True))
    assert (workspace.abandon.call_count, group._state.worker.turn._is_owned()) == (1, False)


def test_a_groups_attributes_and_those_of_a_split():
    settings = types.SimpleNamespace(
        store=dist.HashStore(),
        group_rank=0,
        group_size=1,
        group_id="name",
        global_ranks_in_group=[4],
        timeout=7 * SECOND,
    )
    whole = process_group.ProcessGroup(settings)
    whole.setGroupName("new")
    part, named = whole.split_group([0]), whole.split_group([0], SECOND, None, "its", "own")
    described = [
        (
            each.getGroupName(),
            each.getGroupDesc(),
            each.options._timeout.seconds,
            each._context.global_ranks,
        )
        for each in (part, named)
    ]
    assert described == [("new:split:[0]", "undefined:split", 7, [4]), ("its", "own", 1, [4])]
    assert (whole.split_group([1]), whole.get_group_store()) == (None, settings.store)
    assert (whole._device_types, whole._get_backend("cpu"), whole.getBackendName()) == (
        [],
        whole,
        "shm",
    )
    features = [
        name for name in vars(type(whole)) if name.startswith("supports_") and getattr(whole, name)
    ]
    assert features == ["supports_splitting"]
    whole._group.timeout = None
    assert whole.options._timeout == 0 * SECOND
    for each in (whole, part, named):
        callback = each._context.callbacks.submit((release := threading.Event()).wait)
        each.shutdown()
        release.set()
        callback.result()
        with pytest.raises(RuntimeError, match="after shutdown"):
            each._context.callbacks.submit(object)
    settings.enable_reconfigure = True
    with pytest.raises(NotImplementedError, match="reconfigured"):
        process_group.ProcessGroup(settings)


def test_rank_0_warns_once_for_each_cause_of_a_fallback(monkeypatch, caplog):
    monkeypatch.setattr(process_group, "_reported_fallbacks", set())
    for rank, transport, reason in (
        (1, "uds", "a"),
        (0, "uds", "b"),
        (0, "uds", "b"),
        (0, "tcp", "b"),
        (0, "tcp", "c"),
    ):
        process_group._warn_if_slow([Route(0, "local", ""), Route(1, transport, reason)], rank)
    assert [message[-6:] for message in caplog.messages] == ["uds: b", "tcp: b", "tcp: c"]


@pytest.fixture
def bridge(monkeypatch, held):
    monkeypatch.setattr(gloo, "ProcessGroupGloo", mock.Mock())
    return gloo.GlooBridge(dist.HashStore(), 1, 3, 7, "host")


def posted(calls):
    return [(name, *arguments[1:]) for name, arguments, _ in calls if name in ("send", "recv")]


def test_a_transfer_posts_its_receives_first_and_waits_for_all(bridge, held):
    settings, calls = gloo.ProcessGroupGloo.call_args.args[3], bridge._gloo.mock_calls
    assert (settings._timeout, settings._threads) == (7 * SECOND, 1)
    task = bridge.start([memoryview(b"a"), None, None], [None, None, memoryview(bytearray(1))])
    held.run_all()
    bridge.close()
    assert (task.result(), bridge._gloo) == (None, None)
    assert posted(calls) == [("recv", 2, 0), ("send", 0, 0)]
    assert [call.args[0].days for call in calls[2:]] == [3650] * 2
    with pytest.raises(ClosedError):
        bridge.start([], [])


@pytest.mark.parametrize("cause", ["a peer fails", "a close"])
def test_every_connection_is_cut_so_that_no_peer_still_writes(bridge, held, fake_time, cause):
    calls = bridge._gloo.mock_calls
    bridge._gloo.recv.return_value.wait.side_effect = RuntimeError
    if cause == "a close":
        bridge.start([], [])
        fake_time.on_sleep = held.run_all
        bridge.close()
    else:
        task = bridge.start([], [memoryview(bytearray(1)), None, memoryview(bytearray(1))])
        held.run_all()
        assert type(task.error) is RuntimeError
    assert posted(calls)[-2:] == [("recv", 0, 1), ("recv", 2, 1)]
    assert calls[-1].args == (SECOND / 1000,)


@pytest.mark.parametrize(
    ("own_hosts", "others_version", "is_bridged"),
    [
        (["10.0.0.1"] * 2, 4, True),
        (["fd00::1"] * 2, 6, True),
        (["10.0.0.1"] * 2, 6, False),
        (["10.0.0.1", "10.0.0.2"], 4, False),
        (["fe80::1%eth0"] * 2, 6, False),
        ([""] * 2, 0, False),
    ],
)
def test_gloo_is_used_only_where_each_rank_has_one_address_of_one_version(
    own_hosts, others_version, is_bridged
):
    def all_gather(versions, own):
        versions[:] = own + bytes([others_version] * 3)

    places = [("here", 0), ("here", 0), ("here", 1), ("there", 0)]
    topology = mock.Mock(
        infos=[mock.Mock(kernel=kernel, network=network) for kernel, network in places],
        pipes={rank: mock.Mock(own_host=host) for rank, host in enumerate(own_hosts, 2)},
        prefix="prefix",
    )
    state = types.SimpleNamespace(domain=[0, 1, 2], bridged=[])
    group = mock.Mock(
        rank=0, size=4, timeout=None, _state=state, _store=dist.HashStore(), all_gather=all_gather
    )
    with mock.patch.object(gloo, "GlooBridge") as started:
        gloo.GlooBridgedGroup._bridge_hosts(group, topology)
    assert [call.args[1:] for call in started.mock_calls] == [(0, 4, 0, own_hosts[0])] * is_bridged
    assert state.bridged == [3] * is_bridged


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("all_gather_single_coalesced([a], [])", ValueError),
        ("reduce_scatter_single_coalesced([a], [])", ValueError),
        ("allgather_coalesced([[a], []], [a])", ValueError),
        ("allreduce_coalesced([a, a.to('meta')])", NotImplementedError),
        ("allreduce([torch.ones(2, 1).expand(2, 2)])", NotImplementedError),
        ("allreduce([torch.quantize_per_tensor(a, 1, 0, torch.qint8)])", NotImplementedError),
    ],
)
@pytest.mark.filterwarnings("ignore:.*quantize")
def test_a_call_that_cannot_work_is_refused_before_it_is_queued(group, context, held, call, error):
    with pytest.raises(error):
        eval(f"it.{call}", {"it": Operations(group, context), "a": torch.ones(2), "torch": torch})
    assert not held


def test_slices_of_one_tensor_may_change_shape_and_only_even_ones_go_directly(group, context):
    operations, output = Operations(group, context), torch.ones(4, 1)
    operations.all_to_all_single(output, torch.ones(4), [2, 2], [2, 2], options())
    operations.all_to_all_single(output, torch.ones(4), [], [1, 3], options())
    assert [list(map(len, call.args[1])) for call in group.all_to_all.mock_calls] == [
        [8, 8],
        [4, 12],
    ]
