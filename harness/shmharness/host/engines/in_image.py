"""What the engines share that run an image's own Python, and see none of its containers' files."""

import importlib.metadata
import json
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import pydantic

from shmharness.model import capabilities, engine_requests
from shmharness.model.engine_requests import Reply, Request
from shmharness.model.job import DIRECTORY
from shmharness.util.errors import CannotRunError
from shmharness.util.text import as_text

PYTHON = "python3"
HOW_TO_BUILD = "docker build -f docker/Dockerfile -t IMAGE . in a checkout"
# Prints the version first, in a way that works in every release, so a mismatch can be reported.
DETECT_CAPABILITIES = f"""\
import importlib.metadata, runpy
print(importlib.metadata.version("shmtransport"), flush=True)
runpy.run_module("{capabilities.__name__}", run_name="__main__")
"""

# Runs a command in a container of the cell, and returns its output, or b"" if it failed. The
# container may exit at any moment. A request that is lost then counts as a fault that did not fire.
Execute = Callable[[list[str]], bytes]
_RELAY = [PYTHON, "-m", engine_requests.__name__, DIRECTORY]


class WrongImageError(CannotRunError):
    """An image does not have this release of shmharness."""


def read_capabilities(
    image: str, printed: list[str], failure: str | None
) -> capabilities.Capabilities:
    """Parse the output of DETECT_CAPABILITIES, given its error, or raise WrongImageError."""
    wanted = importlib.metadata.version("shmtransport")
    if printed and printed[0] != wanted:
        problem = f"has shmharness {printed[0]}"
    elif failure or not printed:
        problem = f"has no {PYTHON} that can run shmharness ({failure or 'it said nothing'})"
    else:
        return pydantic.TypeAdapter(capabilities.Capabilities).validate_json(printed[-1])
    advice = f"Cells need version {wanted}, as here: {HOW_TO_BUILD}"
    raise WrongImageError(as_text(f"the image {image!r} {problem}. {advice}"))


def take_request(execute: Execute) -> Request | None:
    """Return the cell's pending request, if there is one."""
    printed = execute(_RELAY)
    return Request(**json.loads(printed)) if printed else None


def send_reply(execute: Execute, reply: Reply) -> None:
    """Give the cell the reply to its request."""
    execute([*_RELAY, engine_requests.to_json(reply)])


def unpack(chunks: Iterable[bytes], target_of: Callable[[Path], Path | None]) -> None:
    """Write each regular file of a tar archive to the target for its name, if it has one."""
    with tempfile.TemporaryFile() as archive:
        archive.writelines(chunks)
        archive.seek(0)
        with tarfile.open(fileobj=archive) as tar:
            for member in tar:
                name = Path(member.name)
                is_plain = member.isfile() and not name.is_absolute() and ".." not in name.parts
                if is_plain and (target := target_of(name)) and (data := tar.extractfile(member)):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.unlink(missing_ok=True)  # it may be another user's
                    with target.open("xb") as copy:
                        shutil.copyfileobj(data, copy)
