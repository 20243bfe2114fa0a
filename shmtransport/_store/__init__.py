"""A key-value store through which processes find each other, like torch's `TCPStore`.

One process, the master, keeps the keys. Every user of the store is a client with a pipe to the
master's server thread, and that includes the master itself.

    store -> client -> connection ==== pipe ====> server -> table

Start with `store`, which has the public `Store`, and then read `server`.

- `client`: the operations, which `shmtransport.pytorch.Store` uses too. `arguments` checks them.
- `connection`: one pipe, multiplexed among the threads of a client.
- `protocol`: the encoding of requests and responses.
- `listener`: the master's port. `auth` runs the handshake, and `fd_limit` counts descriptors.
- `server`: the master's event loop. The core's `store_order.c` orders its clients' requests.
- `table`: the keys and values, without I/O.
"""

from shmtransport._store.store import Store

__all__ = ["Store"]
