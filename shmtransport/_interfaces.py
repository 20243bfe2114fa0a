"""An address of this host to give to other processes. Nothing is sent to find it."""

import contextlib
import fcntl
import os
import socket
import struct
from pathlib import Path

from shmtransport._address import Address, TcpAddress, UnixAddress

_SIOCGIFFLAGS, _SIOCGIFADDR, _IFF_UP = 0x8913, 0x8915, 1


def place() -> tuple[str, int]:
    """This process's kernel and network namespace. Those in one place share a loopback."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return boot, os.stat("/proc/self/ns/net").st_ino


def nearby_address() -> Address:
    """Loopback, if it is up, because every transport can be reached from there."""
    if host := _address_of("lo"):
        return TcpAddress(host, 0)
    return UnixAddress(f"\0shmtransport-{os.urandom(16).hex()}")


def routable_address() -> Address:
    """On the interface that Gloo was told to use, else the default route's, else any."""
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    names = [
        *os.environ.get("GLOO_SOCKET_IFNAME", "").split(","),
        *(route[0] for route in routes if route[1] == route[7] == "00000000"),
        *(name for _, name in socket.if_nameindex()),
    ]
    hosts = filter(None, (_address_of(name) for name in names if name != "lo"))
    return next((TcpAddress(host, 0) for host in hosts), None) or nearby_address()


def _address_of(interface: str) -> str | None:
    request = struct.pack("16s24x", os.fsencode(interface))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock, contextlib.suppress(OSError):
        if struct.unpack_from("16xH", fcntl.ioctl(sock, _SIOCGIFFLAGS, request))[0] & _IFF_UP:
            return socket.inet_ntoa(fcntl.ioctl(sock, _SIOCGIFADDR, request)[20:24])
    return None
