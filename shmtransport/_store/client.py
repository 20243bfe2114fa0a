"""The operations behind both `shmtransport.Store` and `shmtransport.pytorch.Store`.

Timeouts here are in seconds, and may be infinite.
"""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Iterable
from typing import Self

from shmtransport._errors import TransportError
from shmtransport._net.address import TcpAddress
from shmtransport._options import Deadline, Options, make_options
from shmtransport._os import finalizers
from shmtransport._os.finalizers import Closable
from shmtransport._os.unwinding import Ending, escaping_error
from shmtransport._pipe.connect import connect_to_listening, connect_with_retry
from shmtransport._protocol.handshake import Role
from shmtransport._store import protocol
from shmtransport._store.arguments import Data, each_to_bytes, to_bytes, to_integer
from shmtransport._store.auth import TCPSTORE_HINT, store_handshake
from shmtransport._store.connection import GRACE_SECONDS, Connection, Timeout
from shmtransport._store.listener import Master
from shmtransport._store.protocol import ADD, GET, SET, pack_list, unpack_integer, unpack_list

_RING_BYTES = 32256  # two rings and the segment's header make 64 KiB
# A timeout that suits a wait for a key may be too short for a handshake.
_MIN_HANDSHAKE_SECONDS = 30.0


class WorkersMissingError(TimeoutError):
    """Fewer than `world_size` processes joined a master in time."""


def store_options(transports: Iterable[str] | None, authkey: bytes | None) -> Options:
    """Return the options for a store's pipes."""
    return make_options(transports, authkey, False, _RING_BYTES, protocol.MAX_MESSAGE_BYTES)


class Client(Closable):
    """A connection to a master, with a method for each operation. Create one with `open`.

    In the master's own process, it also holds a `reference` that keeps the `master` open.
    """

    _is_open = False

    def __init__(
        self,
        host: str,
        address: TcpAddress,
        options: Options,
        timeout: float,
        *,
        running: bool,
        master: Master | None = None,
        reference: object = None,
    ) -> None:
        """Connect. With `running`, the master has started, so a refused connection is final."""
        self.host, self.port = host, address.port
        self._address, self._options = address, options
        self._owner = os.getpid()
        self._master, self._reference = master, reference
        run_handshake = functools.partial(store_handshake, role=Role.CONNECTOR, options=options)
        deadline = Deadline(max(timeout, _MIN_HANDSHAKE_SECONDS if master else GRACE_SECONDS))
        if running:
            self.pipe = connect_to_listening([str(address)], run_handshake, deadline)
        else:
            try:
                self.pipe = connect_with_retry([address], run_handshake, deadline)
            except TimeoutError as error:
                if isinstance(error.__cause__, TimeoutError | ConnectionResetError):
                    raise TimeoutError(f"{error}. Note that {TCPSTORE_HINT}") from None
                raise
        connection = Connection(self.pipe, f"the store at {host}:{self.port}")
        self._call = connection.call
        # The master waits until its writes are applied, so that exiting at once cannot lose them.
        self._write = connection.call if master else connection.send
        try:
            connection.compare_clocks(deadline.left(at_most=timeout + _MIN_HANDSHAKE_SECONDS))
        except BaseException:
            self.pipe._abort()
            raise
        # post_set(key, value) is a fast `set` in C, which returns False if it has done nothing.
        self.post_set: Callable[[Data, Data], bool] = (
            (lambda *_: False) if master else functools.partial(connection.post, 0, SET)
        )
        self._is_open = True
        finalizers.track(self)

    @classmethod
    def open(
        cls,
        host: str,
        port: int,
        world_size: int | None,
        is_master: bool,
        timeout: float,
        options: Options,
        *,
        wait_for_workers: bool,
        multi_tenant: bool = False,
        descriptor: int | None = None,
    ) -> Self:
        """Start a master if `is_master`, connect, and count this process towards `world_size`.

        As in TCPStore, `multi_tenant` lets the masters of one process share a port, and
        `descriptor` is a listening socket to take over.
        """
        port = operator.index(port)
        _check_arguments(host, port, world_size, is_master)
        with contextlib.ExitStack() as unless_open:
            if is_master:
                reference = object()
                master = Master.open(reference, port, options, descriptor, shared=multi_tenant)
                unless_open.callback(master.close, reference)
                own = master.address
                client = cls(
                    host, own, options, timeout, running=True, master=master, reference=reference
                )
                unless_open.pop_all()
            else:
                client = cls(host, TcpAddress(host, port), options, timeout, running=False)
            unless_open.enter_context(client)
            if wait_for_workers and world_size is not None:
                client._join(world_size, timeout)
            unless_open.pop_all()
        return client

    def _join(self, world_size: int, timeout: float) -> None:
        self.add(protocol.JOINED_KEY, 1, timeout)
        if not self._master:
            return
        try:
            self._call(protocol.AWAIT_COUNT, protocol.JOINED_KEY, to_integer(world_size), timeout)
        except TimeoutError:
            joined = self.add(protocol.JOINED_KEY, 0, timeout)
            raise WorkersMissingError(
                f"Timed out after {timeout:g} seconds waiting for clients on port {self.port}. "
                f"{joined}/{world_size} clients joined."
            ) from None

    def clone(self, timeout: float) -> Self:
        """Return another client of the same master, with a pipe of its own."""
        return type(self)(self.host, self._address, self._options, timeout, running=True)

    def close(self) -> None:
        """Close the pipe, and release the master if this process has one."""
        self._close_after(escaping_error())

    def _end(self, ending: Ending, timeout: float | None) -> None:
        if self._is_closed():
            return
        finished = ending is Ending.FINISHED
        if self._master:  # every request has had its response, so there is nothing to deliver
            self.pipe._abort()
        with contextlib.suppress(TransportError):  # unsent requests do not matter to a dead master
            self.pipe._close(timeout, finished)
        if self._master:
            self._master.close(self._reference, finished=finished)
        self._is_open = False

    def _close_in_background(self) -> None:
        if self._master:
            self._master.release(self._reference)
        super()._close_in_background()

    def _is_closed(self) -> bool:
        return not self._is_open or os.getpid() != self._owner

    def set(self, key: Data, value: Data, timeout: Timeout) -> None:
        """Set a key. Only the master's own client waits for a response."""
        if not self.post_set(key, value):
            self._write(SET, to_bytes(key), to_bytes(value), timeout)

    def get(self, key: Data, timeout: Timeout) -> bytes:
        """Wait for a key, and return its value."""
        return self._call(GET, key.encode() if type(key) is str else to_bytes(key), b"", timeout)

    def add(self, key: Data, amount: int, timeout: Timeout) -> int:
        """Add to a counter, and return the new count."""
        key = key.encode() if type(key) is str else to_bytes(key)
        return unpack_integer(self._call(ADD, key, to_integer(amount), timeout))

    def wait(self, keys: Iterable[Data], timeout: float) -> None:
        """Wait until each key has been set."""
        self._call(protocol.WAIT, b"", pack_list(each_to_bytes(keys)), timeout)

    def check(self, keys: Iterable[Data], timeout: float) -> bool:
        """Return whether all the keys exist."""
        body = pack_list(each_to_bytes(keys))
        return bool(unpack_integer(self._call(protocol.CHECK, b"", body, timeout)))

    def compare_set(self, key: Data, expected: Data, desired: Data, timeout: float) -> bytes:
        """Set a key if it holds `expected`; see `Store.compare_set`."""
        body = pack_list(each_to_bytes([expected, desired]))
        return self._call(protocol.COMPARE_SET, to_bytes(key), body, timeout)

    def delete(self, key: Data, timeout: float) -> bool:
        """Delete a key, and return whether it existed."""
        return bool(unpack_integer(self._call(protocol.DELETE, to_bytes(key), b"", timeout)))

    def append(self, key: Data, value: Data, timeout: float) -> None:
        """Append to a key's value. A missing key counts as empty."""
        self._write(protocol.APPEND, to_bytes(key), to_bytes(value), timeout)

    def multi_get(self, keys: Iterable[Data], timeout: float) -> list[bytes]:
        """Wait for all the keys, and return their values."""
        body = pack_list(each_to_bytes(keys))
        return unpack_list(self._call(protocol.MULTI_GET, b"", body, timeout))

    def multi_set(self, keys: Iterable[Data], values: Iterable[Data], timeout: float) -> None:
        """Set several keys atomically."""
        pairs = zip(each_to_bytes(keys), each_to_bytes(values), strict=True)
        body = pack_list(item for pair in pairs for item in pair)
        self._write(protocol.MULTI_SET, b"", body, timeout)

    def count_keys(self, timeout: float) -> int:
        """Return the number of keys. This includes the counter of joined processes."""
        return unpack_integer(self._call(protocol.COUNT_KEYS, b"", b"", timeout))

    def list_keys(self, timeout: float) -> list[str]:
        """Return the keys, without the counter of joined processes."""
        keys = unpack_list(self._call(protocol.LIST_KEYS, b"", b"", timeout))
        return [key.decode() for key in keys if key != protocol.JOINED_KEY]

    def push(self, key: Data, item: Data, timeout: float) -> None:
        """Add an item to the end of a queue."""
        self._write(protocol.PUSH, to_bytes(key), to_bytes(item), timeout)

    def pop(self, key: Data, block: bool, timeout: float) -> bytes:
        """Take the first item of a queue. An empty one raises QueueEmptyError, unless `block`."""
        return self._call(protocol.POP, to_bytes(key), to_integer(bool(block)), timeout)

    def queue_length(self, key: Data, timeout: float) -> int:
        """Return the number of items in a queue."""
        return unpack_integer(self._call(protocol.QUEUE_LENGTH, to_bytes(key), b"", timeout))

    def barrier(self, key: Data, parties: int, timeout: float) -> None:
        """Add one to the counter `key`, and wait until it has reached `parties`."""
        self._call(protocol.BARRIER, to_bytes(key), to_integer(parties), timeout)


def _check_arguments(host: str, port: int, world_size: int | None, is_master: bool) -> None:
    if not isinstance(host, str):
        raise TypeError(f"host_name must be a str, not {type(host).__name__}")
    if not is_master and (not host or "://" in host):
        raise ValueError(f"host_name must be a host's name or IP address, not {host!r}")
    if port not in (ports := range(0 if is_master else 1, 1 << 16)):
        raise ValueError(f"port must be from {ports[0]} to {ports[-1]}, not {port}")
    if world_size is not None and operator.index(world_size) < 1:
        raise ValueError(f"world_size must be None or at least 1, not {world_size}")
