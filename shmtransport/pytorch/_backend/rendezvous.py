"""A part of the store that no earlier group has used.

torch gives a group the same prefix after `destroy_process_group`, and torchrun keeps its store over
restarts, so the keys of ranks that are long gone may still be there.
"""

import secrets
import time

from torch._C._distributed_c10d import PrefixStore, Store

from shmtransport._options import Deadline

_LATEST = "shm/latest"
_LONGEST_PAUSE = 0.05


def fresh_store(store: Store, rank: int, size: int, timeout: float) -> Store:
    """Rank 0 picks a prefix. The others know that it is new when their own nonce comes back."""
    nonce, deadline = secrets.token_hex(8), Deadline(timeout)
    if rank == 0:
        store.set(_LATEST, nonce)
        fresh = PrefixStore(nonce, store)
        for other in range(1, size):
            question = _hear(fresh, f"question/{other}", other, deadline)
            fresh.set(f"answer/{question}", "")
        return fresh

    pause, prefix = 0.0005, None
    while not deadline.passed:
        # Read first: once it has answered, rank 0 may go on to the next group.
        latest = _hear(store, _LATEST, 0, deadline)
        if prefix and PrefixStore(prefix, store).check([f"answer/{nonce}"]):
            return PrefixStore(prefix, store)
        if latest != prefix:
            prefix = latest
            PrefixStore(prefix, store).set(f"question/{rank}", nonce)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    raise TimeoutError(f"rank 0, or a rank below {rank}, did not join within {timeout:g} s")


def _hear(store: Store, key: str, speaker: int, deadline: Deadline) -> str:
    try:
        store.wait([key], deadline.for_a_store())
        return store.get(key).decode()
    except Exception as error:
        error.add_note(f"The shm backend was waiting for rank {speaker} to join the group.")
        raise
