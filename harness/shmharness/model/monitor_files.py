"""The files in a cell's directory through which the host and a command's monitor communicate."""

import dataclasses
import json
from pathlib import Path
from typing import Any

# The host creates these, empty.
INJECT = "inject.note"  # inject the fault now
TERMINATE = "terminate.note"  # send SIGTERM to the command, if the engine cannot
STOP = "stop.note"  # stop sampling, and report

# The monitor creates these.
READY = "watching.note"  # empty; its name is prefixed with the container's role
FACTS = "facts.note"  # an ObservedContainer
FAULT = "fault.note"  # a FaultRecord
PROGRESS = "progress.note"  # a ShmUse so far, with no timeline
KINDS = "kinds.note"  # the peak bytes so far of each kind of shared memory but /dev/shm
USAGE = "usage.note"  # a ShmUse
QUIET = "quiet.note"  # the last time at which a pod had written too little for a log's rotation

MAX_BACKLOG_SECONDS = 120  # the longest that the fault `backlog` stops processes, in all

# With the namespaces engine, this environment variable holds the command's variables as JSON.
# They may be secrets, and a file would be kept with the results.
VARIABLES = "SHMHARNESS_VARIABLES"


def post(directory: Path, name: str, content: Any) -> None:
    """Write a dataclass or a plain value to the named file as JSON, atomically."""
    temporary = directory / f"draft-{name}"
    temporary.write_text(json.dumps(content, default=dataclasses.asdict))
    temporary.rename(directory / name)
