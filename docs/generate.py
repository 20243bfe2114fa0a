"""Write the reference for the Python API and for the commands: `python docs/generate.py`.

The text comes from docstrings and from the commands' help. A test fails while a page is stale, so
the result must not depend on the terminal, or on the version of click or torch.
"""

import inspect
import re
from pathlib import Path

import click

import shmtransport
from shmharness.cli import shmharness
from shmtransport import aio, pytorch
from shmtransport._group.stats import GroupStats, Route
from shmtransport._pipe.pipe import Copies, Stats
from shmtransport._queue.handle import Reader
from shmtransport._selection import Attempt, Selection
from shmtransport.pytorch import backend, rpc

REFERENCE = Path(__file__).with_name("reference")
NOTICE = "`python docs/generate.py` writes this page from {}, so make any change there."


def by_name(*subjects):
    return {subject.__name__: subject for subject in subjects}


def exported(*names):
    return {name: getattr(shmtransport, name) for name in names}


RECORDS = (Selection, Attempt, Stats, Copies, Reader, Route, GroupStats)
ERRORS = sorted(name for name in shmtransport.__all__ if name.endswith("Error"))
SECTIONS = {
    "Pipes": exported("listen", "connect", "Listener", "Pipe"),
    "Pipes for asyncio": {
        f"aio.{name}": getattr(aio, name) for name in ("listen", "connect", "Listener", "Pipe")
    },
    "The broadcast queue": exported("MessageQueue", "Handle"),
    "The store": exported("Store"),
    "Collectives": exported("Group"),
    "Errors": exported("TransportError", *ERRORS),
    "Records that calls return": by_name(*RECORDS),
    "PyTorch": {
        "pytorch.share_over_memfd": pytorch.share_over_memfd,
        "pytorch.Store": pytorch.Store,
        "pytorch.backend.ProcessGroup": backend.ProcessGroup,
        **{f"pytorch.rpc.{name}": getattr(rpc, name) for name in rpc.__all__},
    },
}
# Users get these from calls, and do not construct them. The same goes for errors and tuples.
NOT_CONSTRUCTED = (
    shmtransport.Listener,
    shmtransport.Pipe,
    aio.Listener,
    aio.Pipe,
    shmtransport.Handle,
    backend.ProcessGroup,
    Exception,
    tuple,
)


def markdown(subject):
    """Return a Google-style docstring, with its sections turned into lists."""
    text = inspect.cleandoc(subject.__doc__ or "")
    text = re.sub(r"^(Args|Attributes|Raises|Returns):$", r"**\1**\n", text, flags=re.M)
    text = re.sub(r"^    ([\w*.]+):", r"- `\1`:", text, flags=re.M)
    text = re.sub(r"^    (?! )", "", text, flags=re.M)
    return re.sub(r"^ {8}", "  ", text, flags=re.M)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def awaited(function):
    returns_coroutine = "Coroutine[" in str(getattr(function, "__annotations__", {}).get("return"))
    return "await " if inspect.iscoroutinefunction(function) or returns_coroutine else ""


def members(subject):
    """Return the public methods and properties that this project gives a class, by name."""
    if not isinstance(subject, type):
        return {}
    if subject is backend.ProcessGroup:  # its other members are for torch to call
        return {name: getattr(subject, name) for name in ("selection", "stats")}
    ours = [base for base in subject.__mro__ if base.__module__.startswith("shmtransport")]
    found = {name: getattr(subject, name) for base in reversed(ours) for name in vars(base)}
    return {
        name: member
        for name, member in found.items()
        if name.islower() and not name.startswith("_")
        if callable(member) or isinstance(member, property)
    }


def api_entry(title, subject):
    is_class = isinstance(subject, type)
    yield f"### {title}"
    if not (is_class and issubclass(subject, NOT_CONSTRUCTED)):
        yield f"`{awaited(subject)}shmtransport.{title}{signature(subject)}`"
    elif issubclass(subject, Exception):
        yield f"A subclass of {' and '.join(f'`{base.__name__}`' for base in subject.__bases__)}."
    elif hasattr(subject, "_fields"):
        yield f"A named tuple: `({', '.join(subject._fields)})`."
    yield markdown(subject)
    for name, member in members(subject).items():
        yield f"#### {title}.{name}"
        if callable(member):
            yield f"`{awaited(member)}{name}{signature(member)}`"
        yield markdown(member)


def api():
    yield "# The Python API"
    yield NOTICE.format("the docstrings")
    yield (
        "The names on this page are public, and anything that starts with `_` may change. Records\n"
        "cannot be imported by name. Only the library calls a constructor that is not shown here."
    )
    yield f"`shmtransport.TRANSPORTS` is `{shmtransport.TRANSPORTS}`, in order of preference."
    for section, subjects in SECTIONS.items():
        yield f"## {section}"
        for title, subject in subjects.items():
            yield from api_entry(title, subject)


def usage(path, command):
    words = [path, "[OPTIONS]"]
    for argument in command.params:
        if isinstance(argument, click.Argument):
            word = argument.metavar or argument.name.upper()
            if not (argument.required or word.startswith("[")):
                word = f"[{word}]"
            words.append(f"{word.removesuffix('...')}..." if argument.nargs == -1 else word)
    return " ".join([*words, getattr(command, "subcommand_metavar", "")]).strip()


def flags(option):
    names = ", ".join([*sorted(option.opts, key=len), *option.secondary_opts])
    if option.is_flag:
        return names
    if isinstance(option.type, click.Choice):
        return f"{names} {'|'.join(option.type.choices)}"
    return f"{names} {option.metavar or option.type.name.split()[0].upper()}"


def meaning(option):
    sentences = [" ".join((option.help or "").split())]
    if option.show_default:
        default = option.show_default if isinstance(option.show_default, str) else option.default
        values = default if isinstance(default, list | tuple) else [default]
        sentences.append(f"Default: {', '.join(map(str, values))}.")
    if isinstance(bounds := option.type, click.IntRange | click.FloatRange):
        if bounds.min is not None:
            sentences.append(f"{'Above' if bounds.min_open else 'At least'} {bounds.min}.")
        if bounds.max is not None:
            sentences.append(f"{'Below' if bounds.max_open else 'At most'} {bounds.max}.")
    return " ".join(sentences).strip()


def command_entry(path, command):
    yield f"## {path}"
    yield f"`{usage(path, command)}`"
    yield "\n".join(line.strip() for line in command.help.replace("\b\n", "").strip().splitlines())
    rows = [
        "| `{}` | {} |".format(*(part(option).replace("|", r"\|") for part in (flags, meaning)))
        for option in command.params
        if isinstance(option, click.Option) and not option.hidden
    ]
    if rows:
        yield "\n".join(["| Option | Meaning |", "|---|---|", *rows])
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from command_entry(f"{path} {name}", subcommand)


def commands():
    yield "# The commands"
    yield NOTICE.format("the commands' own help")
    yield from command_entry("shmharness", shmharness)


def pages():
    """Return the text of each page, by its path."""
    return {
        REFERENCE / f"{page.__name__}.md": "\n\n".join(filter(None, page())) + "\n"
        for page in (api, commands)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
