"""How a cell asks the harness outside to kill, start or pause a container: by files."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from shmharness.inside.agent import wait_until

_REQUEST, _REPLY = "request.json", "reply.json"


@dataclass(frozen=True)
class Request:
    action: Literal["kill", "start", "pause"]
    role: str
    seconds: float = 0.0


@dataclass(frozen=True)
class Reply:
    done: bool  # as the engine itself reports it afterwards
    at: float


def ask(folder: Path, request: Request) -> Reply:
    _post(folder / _REQUEST, request)
    if not wait_until((folder / _REPLY).exists):
        return Reply(done=False, at=0.0)
    return Reply(**_take(folder / _REPLY))


def answer(folder: Path, act: Callable[[Request], Reply]) -> None:
    if (folder / _REQUEST).exists():
        _post(folder / _REPLY, act(Request(**_take(folder / _REQUEST))))


def _post(path: Path, content: Request | Reply) -> None:
    draft = path.with_suffix(".draft")
    with draft.open("x") as file:
        json.dump(dataclasses.asdict(content), file)
    draft.chmod(0o666)
    draft.rename(path)


def _take(path: Path) -> Any:
    content = json.loads(path.read_text())
    path.unlink()
    return content
