"""Fills a /dev/shm of 1 MiB, and prints a pipe's selection."""

from pathlib import Path

import shmtransport

Path("/dev/shm/filler").write_bytes(bytes(1 << 20))
with (
    shmtransport.listen("unix://socket") as listener,
    shmtransport.connect(listener.address) as pipe,
):
    print(pipe.selection)
