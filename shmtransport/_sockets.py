"""Sockets that a forked child does not keep. If it did, peers would not see this process die."""

import os
import socket
import struct
import threading
import weakref
from pathlib import Path

from shmtransport._handshake import Standing
from shmtransport._native import prepare_tcp

# Held while a descriptor is between owners, so that no fork falls into the gap.
no_fork = threading.RLock()
_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    for inherited in list(_open):
        inherited.close()
    no_fork.release()


os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_close_inherited
)


def new_socket(family: int) -> socket.socket:
    with no_fork:
        return adopt(socket.socket(family, socket.SOCK_STREAM))


def accept_socket(server: socket.socket) -> socket.socket:
    with no_fork:
        return adopt(server.accept()[0])


def adopt(sock: socket.socket) -> socket.socket:
    try:
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            prepare_tcp(sock)
    except BaseException:
        sock.close()
        raise
    _open.add(sock)
    return sock


def standing_of(sock: socket.socket) -> Standing:
    if sock.family != socket.AF_UNIX:
        return Standing.UNKNOWN
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    user = struct.unpack("iII", credentials)[1]
    same = user == os.geteuid() and not _stands_for_strangers(user)
    return Standing.SAME_USER if same else Standing.OTHER_USER


def _stands_for_strangers(user: int) -> bool:
    """In a user namespace, every user from outside it shows as "nobody"."""
    return user == 65534 and Path("/proc/self/uid_map").read_text().split()[2] != "4294967295"
