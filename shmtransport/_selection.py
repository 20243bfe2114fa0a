"""The record of how a pipe came by its transport."""

from typing import NamedTuple

TRANSPORTS = ("shm-memfd", "shm-posix", "uds", "tcp")


class Attempt(NamedTuple):
    transport: str
    ok: bool
    reason: str

    def __str__(self) -> str:
        return f"{self.transport}: {'selected' if self.ok else 'not used'}: {self.reason}"


class Selection(tuple[Attempt, ...]):
    """The candidates, best first, down to the one that was selected."""

    __slots__ = ()

    def __str__(self) -> str:
        return "\n".join(map(str, self))


class UnavailableError(Exception):
    """A candidate does not work here. The message is the reason, and names the fix."""


def format_bytes(count: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if count >= unit:
            return f"{round(count / unit, 1):g} {name}"
    return f"{count} bytes"
