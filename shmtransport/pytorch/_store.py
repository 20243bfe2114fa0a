"""`pytorch.Store`: the store as a `torch.distributed.Store`, with TCPStore's interface."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NoReturn, Self, TypeVar

import torch.distributed as dist
from torch._C._distributed_c10d import Store as TorchStore

from shmtransport._errors import PeerClosedError, PeerDiedError, TransportError
from shmtransport._selection import Selection
from shmtransport._store.arguments import Data
from shmtransport._store.client import Client, WorkersMissingError, store_options
from shmtransport._store.connection import NotANumberError, QueueEmptyError
from shmtransport.pytorch import _store_lifetime
from shmtransport.pytorch._dynamo import never_compiled

T = TypeVar("T")

_DEFAULT_TIMEOUT = timedelta(seconds=300)
_ERRORS: dict[type[Exception], type[Exception]] = {
    TimeoutError: dist.DistStoreError,
    QueueEmptyError: dist.QueueEmptyError,
    TransportError: dist.DistNetworkError,
    NotANumberError: dist.DistNetworkError,  # TCPStore disconnects such a client
    OverflowError: TypeError,
    UnicodeEncodeError: TypeError,
}
_TRANSLATED = tuple(_ERRORS)


@never_compiled
class Store(TorchStore):
    """A `torch.distributed.Store` with the arguments, methods and error types of `TCPStore`.

    Both ends must be this store, so it cannot join torchrun's. Keys are `str`. Values are bytes, or
    `str`, which is stored as UTF-8. Threads may share a store. It stays open while Python holds it,
    or holds a `PrefixStore`, process group or backend that was made from it.

    A timeout or Ctrl-C leaves the store usable, but the request may have taken effect. Every call
    that sends a request can raise these errors:

    - `DistStoreError`: The master has not responded 1 s after the timeout.
    - `DistNetworkError`: The master has closed the store or died, this store is closed, or the
      request or its response is larger than 1 GiB.
    - `TypeError`: A key or a value is neither `str` nor bytes.

    Args:
        host_name: The master's host name or IP address. A master listens on every interface,
            whatever this says.
        port: The master's TCP port. A master may pass 0 to get a free one.
        world_size: The number of processes, including the master. If it is given and not negative,
            this process counts as joined, and a master waits until that many have joined.
        is_master: Whether this process keeps the keys.
        timeout: How long a client keeps trying to connect, how long a master waits for
            `world_size`, and the timeout of each later call. Bytes in this position are taken as
            the `authkey`.
        wait_for_workers: If false, this process neither counts as joined nor waits for others.
        multi_tenant: Whether several masters in this process may share the port and its keys.
        master_listen_fd: A listening socket for a master to take over.
        use_libuv: It has no effect, and is accepted because `TCPStore` has it.
        authkey: A key that both ends must have. The default is `SHMTRANSPORT_AUTHKEY`. Without
            one, only the same user in the same network namespace is trusted.
        transports: The transports that are allowed. The default is `SHMTRANSPORT_TRANSPORTS`, or
            else all of them.

    Raises:
        DistNetworkError: A client could not connect in time, or a master cannot listen on the port.
        DistStoreError: Too few processes joined a master in time.
        AuthenticationError: One end does not trust the other.
        NoTransportError: No allowed transport works.
        ProtocolError: The other end is not a store of a compatible release, or the master has no
            file descriptor left.
        ValueError: The host name, the port or `world_size` is not valid.
    """

    _client: Client

    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: timedelta | bytes | None = _DEFAULT_TIMEOUT,
        wait_for_workers: bool = True,
        multi_tenant: bool = False,
        master_listen_fd: int | None = None,
        use_libuv: bool = True,
        *,
        authkey: bytes | None = None,
        transports: Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(timeout, bytes | bytearray):
            if authkey is not None:
                raise TypeError("the authkey is given twice")
            authkey, timeout = timeout, None
        self.set_timeout(_DEFAULT_TIMEOUT if timeout is None else _to_timedelta(timeout))
        if world_size is not None and operator.index(world_size) < 0:
            world_size = None
        _store_lifetime.patch_torch()
        with _translating_connect_errors():
            self._client = Client.open(
                host_name,
                port,
                world_size,
                is_master,
                self._seconds() or math.inf,
                store_options(transports, authkey),
                wait_for_workers=wait_for_workers,
                multi_tenant=multi_tenant,
                descriptor=master_listen_fd,
            )

    def _seconds(self) -> float:
        # This cannot be cached, because a PrefixStore changes the timeout without calling Python.
        seconds: float = self.timeout.total_seconds()  # type: ignore[attr-defined]
        return seconds if seconds > 0 else 0

    def _call(
        self, operation: Callable[..., T], *arguments: Any, timeout: timedelta | None = None
    ) -> T:
        seconds = self._seconds() if timeout is None else _to_timedelta(timeout).total_seconds()
        try:
            return operation(*arguments, max(seconds, 0))
        except _TRANSLATED as error:
            raise _as_torch_error(error) from error

    @property
    def host(self) -> str:
        """The master's host name, as it was given."""
        return self._client.host

    @property
    def port(self) -> int:
        """The master's port. If a master asked for port 0, this is the one that it got."""
        return self._client.port

    @property
    def transport(self) -> str:
        """The transport between this end and the master's server, which is one of `TRANSPORTS`."""
        return self._client.pipe.transport

    @property
    def selection(self) -> Selection:
        """Each transport that was tried, in order, with its `transport`, `ok` and `reason`."""
        return self._client.pipe.selection

    def set(self, key: str, value: Data) -> None:
        """Set a key, and wake the calls that wait for it.

        On a client, this returns once the request has been sent, as `shmtransport.Store.set` does.

        Args:
            key: The key.
            value: Its new value.
        """
        if not self._client.post_set(key, value):
            self._call(self._client.set, key, value)

    def get(self, key: str) -> bytes:
        """Wait until a key is set, and return its value.

        Args:
            key: The key.

        Raises:
            DistStoreError: The key was not set within the store's timeout.
        """
        try:
            return self._client.get(key, self._seconds)
        except _TRANSLATED as error:
            raise _as_torch_error(error) from error

    def add(self, key: str, value: int) -> int:
        """Add to a counter atomically, and return the new count. A missing key counts as 0.

        Args:
            key: The counter's key.
            value: The number to add, which may be negative.

        Raises:
            DistNetworkError: The key holds something other than a 64-bit integer. Unlike with
                `TCPStore`, the client stays connected.
            TypeError: `value` does not fit in a signed 64-bit integer.
        """
        try:
            return self._client.add(key, value, self._seconds)
        except _TRANSLATED as error:
            raise _as_torch_error(error) from error

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        """Wait until each of the keys has been set.

        Args:
            keys: The keys.
            timeout: The longest time to wait. `None` means the store's timeout.

        Raises:
            DistStoreError: Some keys were not set in time. The message names the first ten.
        """
        self._call(self._client.wait, keys, timeout=timeout)

    def check(self, keys: Sequence[str]) -> bool:
        """Return whether all of the keys exist, without waiting for them.

        Args:
            keys: The keys.
        """
        return self._call(self._client.check, keys)

    def compare_set(self, key: str, expected_value: Data, desired_value: Data) -> bytes:
        """Set a key atomically, if it holds the expected value.

        Args:
            key: The key.
            expected_value: The value that it must hold. A missing key matches an empty value.
            desired_value: Its new value.

        Returns:
            The value that the key holds afterwards, or `expected_value` if it is still missing.
        """
        return self._call(self._client.compare_set, key, expected_value, desired_value)

    def delete_key(self, key: str) -> bool:
        """Delete a key, and return whether it existed.

        Args:
            key: The key.
        """
        return self._call(self._client.delete, key)

    def num_keys(self) -> int:
        """Return the number of keys. As with `TCPStore`, the counter of joined processes is one."""
        return self._call(self._client.count_keys)

    # C++ looks for these two methods under other names.
    deleteKey = delete_key  # noqa: N815
    getNumKeys = num_keys  # noqa: N815

    def list_keys(self) -> list[str]:
        """Return the keys. Behind a `PrefixStore`, torch raises `NotImplementedError` instead."""
        return self._call(self._client.list_keys)

    def has_extended_api(self) -> bool:
        """Return true, which tells torch that `append`, `multi_get` and `multi_set` exist."""
        return True

    def append(self, key: str, value: Data) -> None:
        """Append to a key's value atomically. A missing key counts as empty.

        Args:
            key: The key.
            value: The bytes to append.
        """
        self._call(self._client.append, key, value)

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        """Wait until all of the keys are set, and return their values in the same order.

        Args:
            keys: The keys.

        Raises:
            DistStoreError: Some keys were not set within the store's timeout.
        """
        return self._call(self._client.multi_get, keys)

    def multi_set(self, keys: Sequence[str], values: Sequence[Data]) -> None:
        """Set several keys atomically.

        Args:
            keys: The keys.
            values: A value for each key.

        Raises:
            DistStoreError: The numbers of keys and values differ.
        """
        if len(keys) != len(values):
            raise dist.DistStoreError(f"multi_set got {len(keys)} keys and {len(values)} values")
        self._call(self._client.multi_set, keys, values)

    def queue_push(self, key: str, value: Data) -> None:
        """Add an item to the end of a queue.

        Behind a `PrefixStore`, torch raises `NotImplementedError` for every queue operation.

        Args:
            key: The queue's key.
            value: The item.
        """
        self._call(self._client.push, key, value)

    def queue_pop(self, key: str, block: bool = True) -> bytes:
        """Remove the first item of a queue, and return it. A timeout or Ctrl-C loses no item.

        Args:
            key: The queue's key.
            block: Whether to wait for an item if the queue is empty.

        Raises:
            QueueEmptyError: The queue is empty, and `block` is false.
            DistStoreError: No item came within the store's timeout.
        """
        try:  # not through `_call`, whose return gives Ctrl-C a chance to drop the item
            return self._client.pop(key, block, self._seconds())
        except _TRANSLATED as error:
            raise _as_torch_error(error) from error

    def queue_len(self, key: str) -> int:
        """Return the number of items in a queue.

        Args:
            key: The queue's key.
        """
        return self._call(self._client.queue_length, key)

    def barrier(self, key: str, world_size: int, timeout: timedelta | None = None) -> None:
        """Wait until `world_size` callers have reached the barrier.

        A caller that Ctrl-C interrupts no longer counts as having reached it.

        Args:
            key: The key of the barrier's counter. Use a new key for each barrier.
            world_size: The number of callers.
            timeout: The longest time to wait. `None` means the store's timeout.

        Raises:
            DistStoreError: Too few callers came in time.
        """
        self._call(self._client.barrier, key, world_size, timeout=timeout)

    def clone(self) -> Self:
        """Return another client of the same master, with its own connection and the same timeout.

        Once torch has been given this store, a clone stays open as long as this store does, unless
        you close the clone.

        Raises:
            DistNetworkError: The master cannot be reached.
        """
        clone = type(self).__new__(type(self))
        TorchStore.__init__(clone)
        clone.set_timeout(self.timeout)  # type: ignore[attr-defined]
        with _translating_connect_errors():
            clone._client = self._client.clone(self._seconds())
        _store_lifetime.keep_clone(self, clone)
        return clone

    def close(self) -> None:
        """Close the store now, without waiting for the last reference to go.

        This behaves as `shmtransport.Store.close` does. Later calls raise `DistNetworkError`, and
        so do the calls of a master's clients.
        """
        self._client.close()

    def __repr__(self) -> str:
        return f"<shmtransport.pytorch.Store at {self.host}:{self.port} over {self.transport}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a store cannot be pickled or copied; pass the port, and connect there")


def _to_timedelta(timeout: object) -> timedelta:
    if isinstance(timeout, float):  # torch takes these as seconds
        return timedelta(seconds=timeout)
    if not isinstance(timeout, timedelta):
        raise TypeError(
            f"a timeout is a timedelta and an authkey is bytes; got {type(timeout).__name__}"
        )
    return timeout


def _as_torch_error(error: Exception) -> Exception:
    return next(theirs for ours, theirs in _ERRORS.items() if isinstance(error, ours))(str(error))


@contextlib.contextmanager
def _translating_connect_errors() -> Iterator[None]:
    """Translate the errors of connecting. Those that TCPStore lacks keep their own types."""
    try:
        yield
    except WorkersMissingError as error:
        raise dist.DistStoreError(str(error)) from error
    except (OSError, PeerClosedError, PeerDiedError) as error:
        raise dist.DistNetworkError(str(error)) from error
