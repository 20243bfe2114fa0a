import asyncio
import functools
import gc
import inspect
import os

import pytest

from support import CALL_TIMEOUT


def _descriptors():
    gc.collect(1)
    return len(os.listdir("/proc/self/fd"))


def _run_in_loop(test, new_loop, **arguments):
    """Run a test, and check that it leaves no descriptor open or registered with the loop."""
    with asyncio.Runner(loop_factory=new_loop) as runner:
        problems, loop = [], runner.get_loop()
        loop.set_exception_handler(lambda _, problem: problems.append(problem))
        runner.run(asyncio.sleep(0))
        before = _descriptors()
        runner.run(asyncio.wait_for(test(**arguments), CALL_TIMEOUT))
        runner.run(loop.shutdown_default_executor())  # whose threads may have files open
        assert not problems
        if isinstance(loop, asyncio.SelectorEventLoop):
            assert len(loop._selector.get_map()) == 1  # the loop's own wake-up
            assert _descriptors() <= before


@pytest.fixture(params=["asyncio", "uvloop"], autouse=True)
def _each_loop(request, monkeypatch):
    if inspect.iscoroutinefunction(test := request.node.obj):
        new_loop = pytest.importorskip(request.param).new_event_loop
        monkeypatch.setattr(request.node, "obj", functools.partial(_run_in_loop, test, new_loop))
