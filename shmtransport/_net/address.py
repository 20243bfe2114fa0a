"""Addresses: unix:///path, unix://@name and tcp://host:port."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from shmtransport._options import Deadline
from shmtransport._os.tasks import Task
from shmtransport._os.threads import Thread, green_threads

_LONGEST_SOCKET_NAME = 107
_FORMS = "unix:///path, unix://@name or tcp://host:port"


class UnixAddress(NamedTuple):
    """The path of a socket file, or an abstract name, which starts with "\\0"."""

    name: str  # a path, or a NUL and an abstract name

    @property
    def is_file(self) -> bool:
        """Whether it is in the file system, and not abstract."""
        return not self.name.startswith("\0")

    @property
    def needs_resolver(self) -> bool:
        """Whether `resolve` may have to wait for a name server."""
        return False

    def __str__(self) -> str:
        return f"unix://{self.name}" if self.is_file else f"unix://@{self.name[1:]}"

    def resolve(self, deadline: Deadline) -> list[tuple[int, Any]]:
        """Return the address family and the argument for `bind` or `connect`, in a list."""
        return [(socket.AF_UNIX, self.name)]


class TcpAddress(NamedTuple):
    """A host name or IP address, and a port."""

    host: str
    port: int

    @property
    def needs_resolver(self) -> bool:
        """Whether `resolve` may have to wait for a name server."""
        with contextlib.suppress(socket.gaierror):
            return not self._look_up(socket.AI_NUMERICHOST)
        return True

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tcp://{host}:{self.port}"

    def resolve(self, deadline: Deadline) -> list[tuple[int, Any]]:
        """Return each address family and argument for `bind` or `connect` that the host has."""
        with contextlib.suppress(socket.gaierror):
            return self._look_up(socket.AI_NUMERICHOST)
        if green_threads():  # which have a resolver of their own
            return self._look_up(0)
        # The resolver ignores timeouts and Ctrl-C, so it runs on a thread that can be abandoned.
        answer = Task[list[tuple[int, Any]]]()
        if not Thread(lambda: answer.run(lambda: self._look_up(0))).wait(deadline):
            raise socket.gaierror(socket.EAI_AGAIN, "the name server did not answer")
        return answer.result()

    def _look_up(self, flags: int) -> list[tuple[int, Any]]:
        host = self.host.encode()  # text would load the idna codec, which fails obscurely
        found = socket.getaddrinfo(host, self.port, type=socket.SOCK_STREAM, flags=flags)
        return [(family, target) for family, _, _, _, target in found]


Address = UnixAddress | TcpAddress


@contextlib.contextmanager
def shortened(place: Any) -> Iterator[Any]:
    """Yield a name for the socket that is short enough for `bind` and `connect`."""
    if not isinstance(place, str) or place.startswith("\0") or _fits(place):
        yield place
    elif _fits(relative := _relative(place)):
        yield relative
    else:
        directory = os.open(os.path.dirname(place), os.O_PATH)
        try:
            yield f"/proc/self/fd/{directory}/{os.path.basename(place)}"
        finally:
            os.close(directory)


def _relative(path: str) -> str:
    """Drop the current directory from the path's start. `relpath` misreads ".." after a link."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        return str(Path(path).relative_to(os.getcwd()))
    return path


def _fits(name: str) -> bool:
    return len(os.fsencode(name)) <= _LONGEST_SOCKET_NAME


def parse_address(text: str) -> Address:
    """Parse an address as users write it, or raise `ValueError`."""
    if not isinstance(text, str):
        raise TypeError(f"an address is a string, one of {_FORMS}; not {text!r}")
    scheme, _, rest = text.partition("://")
    if scheme == "unix" and rest not in ("", "@") and "\0" not in rest:
        name = "\0" + rest[1:] if rest.startswith("@") else str(Path(rest).absolute())
        last_part = name[1:] if rest.startswith("@") else os.path.basename(name)
        if not _fits(last_part):
            raise ValueError(
                f"{name!r} is too long: a unix socket's name ends at {_LONGEST_SOCKET_NAME} bytes"
            )
        return UnixAddress(name)
    if scheme == "tcp":
        try:
            parts = urlsplit(text)
            if parts.hostname and parts.port is not None and parts.netloc == rest.rstrip("/"):
                return TcpAddress(parts.hostname, parts.port)
        except ValueError as error:
            raise ValueError(f"{text!r} is not an address: {error}") from None
    raise ValueError(f"{text!r} is not an address: use {_FORMS}")
