"""Keeps a container's output in its pod's volume, because kubelet serves only a long log's end.

The container starts through `WRAPPER`, which is docker/redirect_output.c and gives it a named pipe.
The helper copies that pipe to a file with `keep`, and the host reads the file with:

    python -m shmharness.model.pod_logs ROLE [OFFSET]
"""

import contextlib
import os
import select
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from shmharness.model.cell import MAIN
from shmharness.model.job import DIRECTORY
from shmharness.util.log_file import copy_head_and_tail

LOGS = Path(DIRECTORY, "logs")
WRAPPER = Path("/opt/shmtransport/bin/redirect-output")  # only in docker/Dockerfile's image
_POLL_SECONDS = 0.05
_SEND_SECONDS = 30  # then a reader dies, since the host may have lost its connection
_PIPE_BYTES = 1 << 20  # the most that a pipe holds


def keep(*roles: str) -> None:
    """Copy each container's pipe to its log, in the background, until `main` has exited."""
    LOGS.mkdir(exist_ok=True)
    for role in roles:
        threading.Thread(target=_keep, args=[role], daemon=True).start()


def _keep(role: str) -> None:
    copy_head_and_tail(_read(LOGS / role), LOGS / f"{role}.log")
    (LOGS / f"{role}.done").touch()


def _read(pipe: Path) -> Iterator[bytes]:
    with contextlib.suppress(FileExistsError):  # a sidecar starts before the helper
        os.mkfifo(pipe)
    # A peer may be restarted. Being a writer too, the helper sees no end of file meanwhile.
    end = os.open(pipe, os.O_NONBLOCK | (os.O_RDONLY if pipe.name == MAIN else os.O_RDWR))
    is_last = False
    while not is_last:
        is_last = (LOGS / f"{MAIN}.done").exists()
        if select.select([end], [], [], _POLL_SECONDS)[0]:
            yield (chunk := os.read(end, _PIPE_BYTES))
            is_last |= not chunk


def send(role: str, offset: str = "") -> bool:
    """Print the log as it grows. Return whether a host that gave an offset has to ask again.

    It has to until nothing is left, because containerd may drop the end of a process's output.
    """
    signal.alarm(_SEND_SECONDS if offset else 0)
    with (LOGS / f"{role}.log").open("a+b") as log:  # the helper may not have created it yet
        start = log.seek(int(offset or 0))
        while not (LOGS / f"{role}.done").exists():
            shutil.copyfileobj(log, sys.stdout.buffer)
            sys.stdout.flush()
            time.sleep(_POLL_SECONDS)
        shutil.copyfileobj(log, sys.stdout.buffer)
        return bool(offset) and log.tell() > start


if __name__ == "__main__":
    sys.exit(send(*sys.argv[1:]))
