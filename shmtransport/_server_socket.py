"""The listening socket, and its file if it has one."""

import contextlib
import errno
import os
import socket
import stat

from shmtransport._address import Address, TcpAddress, UnixAddress
from shmtransport._options import Deadline
from shmtransport._sockets import new_socket

_WHOLE_BACKLOG = 2**31 - 1  # the kernel cuts this down to net.core.somaxconn


class ServerSocket:
    def __init__(self, address: Address, *, open_to_all_users: bool) -> None:
        self._file: tuple[str, os.stat_result] | None = None
        # IPv4 first: for "localhost", that is the one that every container has.
        family, place = min(address.resolve(Deadline(None)), key=lambda found: found[0])
        self.sock = new_socket(family)
        try:
            if isinstance(address, UnixAddress) and address.is_file:
                self._listen_on_file(address.name, open_to_all_users=open_to_all_users)
            else:
                self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                self.sock.bind(place)
                self.sock.listen(_WHOLE_BACKLOG)
            is_tcp = isinstance(address, TcpAddress)
            self.address = TcpAddress(*self.sock.getsockname()[:2]) if is_tcp else address
        except BaseException:
            self.close()
            raise

    def _listen_on_file(self, path: str, *, open_to_all_users: bool) -> None:
        if _is_stale(path):
            os.unlink(path)
        self.sock.bind(path)
        self._file = (path, os.lstat(path))
        self.sock.listen(_WHOLE_BACKLOG)
        if open_to_all_users:
            os.chmod(path, 0o666)

    def close(self) -> None:
        if self._file:
            path, bound = self._file
            self._file = None
            with contextlib.suppress(OSError):
                if os.path.samestat(bound, os.lstat(path)):  # else a successor has the name
                    os.unlink(path)
        self.sock.close()


def _is_stale(path: str) -> bool:
    try:
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise FileExistsError(errno.EEXIST, "a file that is not a socket has that name")
    except FileNotFoundError:
        return False
    # A datagram gets EPROTOTYPE from any live stream socket, even one that is not listening yet.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(path) == errno.ECONNREFUSED
