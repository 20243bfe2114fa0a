"""What is in `public_surface.txt` is promised: a change needs an entry in CHANGELOG.md."""

import importlib
import inspect
import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import torch.distributed as dist

import shmtransport
from shmtransport.pytorch import rpc
from support import connected, listen, run
from support.groups import formed as formed_group
from support.queues import formed as formed_queue

# Users get these from calls, and do not make them.
NOT_CONSTRUCTED = {"Connection", "Handle", "Listener", "Pipe", "ProcessGroup"}


def public(names):
    return sorted(name for name in names if not name.startswith("_"))


def signature(function):
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(inspect.Signature([each for each in bare if each.name != "self"]))


def members(title, subject):
    """Of a class, or of an instance, which may have more."""
    kind = subject if isinstance(subject, type) else type(subject)
    base = next(each for each in kind.__mro__ if not each.__module__.startswith("shmtransport"))
    for name in public({*dir(subject), *getattr(kind, "__annotations__", ())} - set(dir(base))):
        if hasattr(kind, "_fields") or not name.islower():
            continue  # fields are listed in their order, and camelCase is for torch's C++
        if base is dist.ProcessGroup and name not in ("selection", "stats"):
            continue  # the rest are for one version of torch or another to call
        member = getattr(kind, name, None)
        yield f"{title}.{name}{signature(member) if callable(member) else ''}"
    if base is dist.Store:  # torch's ProcessGroup, unlike this, is called by torch alone
        for name in public(set(vars(kind)) & set(dir(base))):
            yield f"{title}.{name}{signature(getattr(kind, name))}"


def exported(module):
    for name in module.__all__:
        title, value = f"{module.__name__}.{name}", getattr(module, name)
        if isinstance(value, type) and issubclass(value, Exception):
            yield f"{title} < {', '.join(base.__name__ for base in value.__bases__)}"
        elif not callable(value):
            yield f"{title} = {value!r}"
        else:
            yield title + ("" if name in NOT_CONSTRUCTED else signature(value))
            if isinstance(value, type):
                yield from members(title, value)


def given_out():
    with (
        connected("uds") as (pipe, _),
        listen("uds") as listener,
        shmtransport.Store("127.0.0.1", 0, is_master=True) as store,
        formed_queue(["uds"]) as (writer, (reader,)),
        formed_group([0]) as (group,),
    ):
        errors = shmtransport.NoTransportError(""), shmtransport.BufferTooSmallError("")
        for each in (pipe, listener, store, writer, reader, writer.handle, group, *errors):
            yield from members(f"shmtransport.{type(each).__name__}", each)
        records = {
            "Pipe.stats": pipe.stats,
            "Pipe.copies": pipe.copies,
            "Pipe.selection[]": pipe.selection[0],
            "MessageQueue.readers[]": writer.readers[0],
            "Group.stats": group.stats,
            "Group.selection[]": group.selection[0],
        }
    for title, record in (records | {"pytorch.rpc.Connection": rpc.Connection}).items():
        yield f"shmtransport.{title}: {', '.join(record._fields)}"


def surface():
    def modules(package):
        yield package
        for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
            if public([found.name]):
                yield from modules(importlib.import_module(f"{package.__name__}.{found.name}"))

    return sorted(
        {*(line for each in modules(shmtransport) for line in exported(each)), *given_out()}
    )


def test_names_and_signatures_are_those_that_were_promised():
    assert surface() == Path(__file__).with_name("public_surface.txt").read_text().splitlines()


def test_pickles_name_no_private_module():
    with shmtransport.MessageQueue(0, 0) as queue:
        for each in (queue.export_handle(), shmtransport.PeerDiedError("gone")):
            assert b"shmtransport._" not in pickle.dumps(each)
            assert type(pickle.loads(pickle.dumps(each))) is type(each)


def test_the_import_loads_only_the_pipes():
    loaded = run("print(*sys.modules)").split()
    slow = ["shmtransport._group", "shmtransport._queue", "shmtransport._store", "shmharness"]
    slow += ["torch", "numpy", "tenacity", "typing_extensions", "multiprocessing"]
    assert "shmtransport._pipe.pipe" in loaded
    assert [name for name in slow if name in loaded] == []


def test_all_but_the_pytorch_parts_need_only_the_standard_library():
    source = """if True:
        import importlib, pkgutil, sys
        before = set(sys.modules)
        import shmtransport
        def load(package):
            for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
                if found.name != "pytorch":
                    load(importlib.import_module(f"{package.__name__}.{found.name}"))
        load(shmtransport)
        print(*{name.partition(".")[0] for name in sys.modules.keys() - before})
    """
    loaded = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert set(loaded) - sys.stdlib_module_names - {"__mp_main__"} == {"shmtransport"}


def test_the_pytorch_package_loads_torch_only_for_its_parts():
    assert run("import shmtransport.pytorch; print('torch' in sys.modules)") == "False\n"
