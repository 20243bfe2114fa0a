"""The keys of a matrix file, as pydantic models, and the error messages for invalid ones."""

import difflib
import math
import mmap
import os
import re
import reprlib
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from shmharness.container.faults.registry import FAULTS, FAULTS_FOR_COMMANDS
from shmharness.container.peers.registry import PEERS
from shmharness.host.engines.docker.flags import PASS_THROUGH
from shmharness.model import adapters
from shmharness.model.cell import Channel, Share, StockTransport, Suite, Transport, Workload
from shmharness.util.errors import CannotRunError
from shmharness.util.sizes import amount, parse_size

FORMAT = 1
_MIN_POD_MEMORY = 128 << 20  # the requests of a pod's containers have to fit


def parse_pages(value: object) -> int | None:
    """Return the bytes in a size such as "16 pages" on this machine, or None for another value."""
    pages = re.fullmatch(r"(\d{1,15}) pages?", value, re.ASCII) if isinstance(value, str) else None
    return int(pages[1]) * mmap.PAGESIZE if pages else None


def _size(value: object) -> object:
    if (size := parse_pages(value)) is not None:
        return size
    return parse_size(value) if isinstance(value, str) else value


def _ipc(value: object) -> object:
    if isinstance(value, str) and value.startswith("container:") and value != "container:":
        raise ValueError('write "container": the harness starts the donor itself')
    return "container" if value == "container:" else value


def _user(value: object) -> object:
    if not re.fullmatch(r"\w[\w.-]*(:\w[\w.-]*)?", str(value), re.ASCII):
        raise ValueError(f'{value!r} is not a user, such as "1000:1000"')
    return str(value)


def _memory(limit: int) -> int:
    if limit < 6 << 20:
        raise ValueError(f"Docker takes no limit below 6m, and this is {amount(limit)}")
    return limit


def _fault(name: str, info: pydantic.ValidationInfo) -> str:
    if name != "none" and name not in FAULTS:
        valid = FAULTS_FOR_COMMANDS if info.data.get("command") else FAULTS
        raise ValueError(_unknown("fault", name, ["none", *valid]))
    return name


def _peer(name: str) -> str:
    if name not in PEERS:
        raise ValueError(_unknown("peer", name, PEERS))
    return name


def _adapter(name: str) -> str:
    if not adapters.is_file(name) and os.path.isfile(f"{name}.py") and not adapters.bundled(name):
        name = f"{name}.py"
    if not adapters.is_file(name):
        if not all(part.isidentifier() for part in (adapters.bundled(name) or name).split(".")):
            raise ValueError(f"{name!r} is neither a module's name nor the path of a .py file")
        return name
    if not (name.endswith(".py") and os.path.isfile(name)):
        raise ValueError(f"there is no Python file {os.path.abspath(name)}")
    if ":" in (path := os.path.realpath(name)):
        raise ValueError(f"Docker cannot mount {path}, which has a colon in it")
    return path


def _variable_name(name: str) -> str:
    if "=" in name:
        raise ValueError("give only the name here, or set its value in docker.environment")
    return name


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    return text


def _percentage(value: object) -> object:
    number = re.fullmatch(r"(\d{1,3}(?:\.\d{1,6})?) ?%", str(value), re.ASCII)
    if not (number and 0 < float(number[1]) <= 100):
        raise ValueError(f'write a percentage above 0 and up to 100, as in "80%", not {value!r}')
    return f"{number[1]}%"


def _network(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise ValueError(f"{name!r} is not the name of a network")
    return name


def _docker_options(options: dict[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        if name not in PASS_THROUGH:
            raise ValueError(_NOT_PASSED.get(name) or _unknown("Docker option", name, PASS_THROUGH))
        try:
            pydantic.TypeAdapter(PASS_THROUGH[name].kind).validate_python(value, strict=True)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            shown = "" if name == "environment" else f", not {value!r}"  # it may hold secrets
            key = ".".join(map(str, [name, *first["loc"]]))
            raise ValueError(f"{key}: {first['msg']}{shown}") from None
    if malformed := [
        volume for volume in options.get("volumes", ()) if not re.match("/.*:/", volume)
    ]:
        raise ValueError(f'volumes: write {malformed[0]!r} as "/host/path:/container/path"')
    return options


_NOT_PASSED = {
    "privileged": "cells are never privileged",
    **dict.fromkeys(
        ("network", "network_mode", "network_disabled", "links", "ports", "publish_all_ports"),
        "cells get no network, except that a command can join one with the key network",
    ),
    **{
        option: f"docker.{option} is reserved: the harness starts, watches and removes containers"
        for option in (
            *("auto_remove", "detach", "healthcheck"),
            *("log_config", "name", "restart_policy", "use_config_proxy", "version"),
        )
    },
    **{
        option: f"Docker on Linux has no flag for docker.{option}"
        for option in ("cpu_count", "cpu_percent", "init_path", "lxc_conf")
    },
    **{
        option: f"set the key {key} instead of docker.{option}"
        for option, key in {
            "command": "command",
            "image": "image",
            "shm_size": "shm_size",
            "ipc_mode": "ipc",
            "mem_limit": "memory",
            "nano_cpus": "cpus",
            "user": "user",
            "read_only": "read_only",
        }.items()
    },
}

Size = Annotated[int, BeforeValidator(_size), Field(ge=0, lt=1 << 62)]


class _Table(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Settings(_Table):
    """The keys that describe a cell. Each can be fixed for a group, or be one of its axes."""

    shm_size: Size | None = None
    ipc: Annotated[
        Literal["private", "shareable", "host", "none", "container"], BeforeValidator(_ipc)
    ] = "private"
    donor_shm_size: Size | None = None
    shm: Literal["normal", "full", "read-only"] = "normal"
    memfd: Literal["allowed", "denied"] = "allowed"
    user: Annotated[str, BeforeValidator(_user)] | None = None
    read_only: bool = False
    drop_capabilities: bool = False
    memory: Annotated[Size, AfterValidator(_memory)] | None = None
    pod_memory: Annotated[Size, Field(ge=_MIN_POD_MEMORY)] | None = None
    cpus: Annotated[float, Field(ge=0.01, le=100_000)] | None = None
    one_cpu: bool = False
    share: Literal[Share, "none"] = "none"
    network: Annotated[str, AfterValidator(_network)] | None = None
    docker: Annotated[dict[str, Any], AfterValidator(_docker_options)] = {}

    command: list[str] = []  # declared before `fault`, whose validator reads it
    adapter: Annotated[str, AfterValidator(_adapter)] = adapters.OURS
    transport: Annotated[str, Field(min_length=1)] = "auto"
    expect: Annotated[str, Field(min_length=1)] | None = None
    address: Literal["unix", "tcp"] | None = None
    timeout: Annotated[float, Field(gt=0)] = 300.0
    fault: Annotated[str, AfterValidator(_fault)] = "none"
    workload: Workload = "pipe"
    rounds: Annotated[int, Field(ge=1, le=100_000)] | None = None
    suite: Suite = "conformance"
    tests: str = ""
    examples: Annotated[int, Field(ge=1, le=100_000)] = 50
    channel: Channel = "basic"

    image: Annotated[str, Field(min_length=1)] | None = None
    directory: Annotated[str, AfterValidator(os.path.abspath)] | None = None
    python_prefix: Annotated[str, AfterValidator(os.path.abspath)] | None = None
    ready: str = ""
    drive: str = ""
    max_peak: Annotated[str, BeforeValidator(_percentage)] | None = None
    pass_env: list[Annotated[str, Field(min_length=1), AfterValidator(_variable_name)]] = []
    fault_at: Annotated[float, Field(ge=0)] = 0.0
    fault_after: str = ""
    expect_error: Annotated[str, Field(min_length=1), AfterValidator(_pattern)] | None = None
    peer: Annotated[str, AfterValidator(_peer)] | None = None
    message_size: Annotated[Size, Field(ge=1, le=1 << 30)] = 1 << 20


class Group(Settings):
    """One [[group]] table: fixed settings, axes, and the combinations to leave out."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._+-]{0,59}$")]
    axes: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    exclude: list[Annotated[dict[str, Any], Field(min_length=1)]] = Field([], max_length=1000)

    @property
    def cell_count(self) -> int:
        """The number of cells before any are excluded."""
        return math.prod(map(len, self.axes.values()))


class MatrixFile(_Table):
    """The top level of a matrix file."""

    format: int
    group: Annotated[list[dict[str, Any]], Field(min_length=1)]


Model = TypeVar("Model", bound=_Table)


def check(model: type[Model], table: Mapping[str, Any], where: str) -> Model:
    """Validate a table, or raise CannotRunError for its first mistake, prefixed with `where`."""
    try:
        return model.model_validate(table)
    except pydantic.ValidationError as error:
        # A misspelt key also gives a missing one. Report the misspelling, which is the cause.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise CannotRunError(f"{where}: {_describe(model, first)}") from None


def check_transports(settings: Settings, where: str) -> None:
    """Raise CannotRunError for a transport that ours lacks. Another adapter names its own."""
    for key, other in (("transport", "auto"), ("expect", "none")):
        valid = [*typing.get_args(Transport), *typing.get_args(StockTransport), other]
        if settings.adapter == adapters.OURS and getattr(settings, key) not in (None, *valid):
            raise CannotRunError(
                f"{where}: {key}: {_unknown('value', getattr(settings, key), valid)}"
            )


def _describe(model: type[_Table], error: Mapping[str, Any]) -> str:
    key, value = ".".join(map(str, error["loc"])), error["input"]
    match error["type"]:
        case _ if model is Group and key in Settings.model_fields and isinstance(value, list):
            return f"{key} takes one value; to try each of a list, move it to axes.{key}"
        case "list_type" if key == "command":
            return 'command is a list of words, as in ["python", "train.py"]; no shell splits it'
        case "list_type" if key == "group":
            return "start each group with [[group]], in two pairs of brackets"
        case "list_type" if key.startswith("axes."):
            example = "{...}" if isinstance(value, dict) else repr(value)  # it may hold secrets
            return f"{key} is a list of the values to try, as in [{example}]"
        case "extra_forbidden":
            return _unknown("key", key, model.model_fields)
        case "string_pattern_mismatch":
            return f"{key}: it goes into paths, so use up to 60 ASCII letters, digits and . _ + -"
        case "missing":
            return f"the key {key!r} is missing"
        case "literal_error":
            return f"{key}: " + _unknown(
                "value", value, _choices(model.model_fields[key].annotation)
            )
        case "value_error":
            return f"{key}: {error['ctx']['error']}"
    shown = "" if isinstance(value, dict | list) else f", not {reprlib.repr(value)}"
    return f"{key}: {error['msg']}{shown}"


def _choices(annotation: Any) -> list[str]:
    if isinstance(annotation, str):
        return [annotation]
    return [choice for part in typing.get_args(annotation) for choice in _choices(part)]


def _unknown(kind: str, given: object, valid: Iterable[str]) -> str:
    names = list(valid)
    # Suggest a spelling only for a string. Otherwise `false` would suggest "allowed".
    word = given.lower() if isinstance(given, str) else ""
    nearest = difflib.get_close_matches(word, names, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"use one of: {', '.join(names)}"
    return f"unknown {kind} {given!r}; {hint}"
