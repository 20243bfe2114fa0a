"""The addresses of this host to give to other processes. Nothing is sent to find them.

No one address is right for every peer, so a server listens on all and the peer tries each in turn.
"""

import contextlib
import errno
import ipaddress
import os
import socket
import zlib
from pathlib import Path

from shmtransport._native import interface_addresses
from shmtransport._net.address import Address, TcpAddress, UnixAddress

_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_WILDCARDS = ("0.0.0.0", "::")


def place() -> tuple[str, int]:
    """Identify this process's kernel and network namespace. Equal ones share a loopback."""
    # Machines that start from one snapshot have the same boot id and namespace.
    addresses = zlib.crc32(repr(sorted(_hosts())).encode())
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return boot, os.stat("/proc/self/ns/net").st_ino << 32 | addresses
    except (FileNotFoundError, PermissionError):  # in a sandbox, which has a kernel of its own
        return f"{os.uname().nodename} {addresses}", 0


def loopback_address() -> Address:
    """Return where to listen for peers in this network namespace.

    That is loopback if it is up, because any transport can be negotiated from a TCP connection.
    """
    for _, host in _listed():
        if host in ("127.0.0.1", "::1"):
            return TcpAddress(host, 0)
    return abstract_address()


def abstract_address() -> UnixAddress:
    """Return a new name for a unix socket, which only this network namespace can reach."""
    return UnixAddress(f"\0shmtransport-{os.urandom(16).hex()}")


def every_interface(port: int) -> TcpAddress:
    """The wildcard address, for both IP versions where the kernel has them."""
    return TcpAddress(_WILDCARDS[socket.has_dualstack_ipv6()], port)


def routable_address() -> Address:
    """Return where to listen for other hosts: on Gloo's interface if one is set, or else on all."""
    names = [name for name in os.environ.get(_INTERFACE_VARIABLE, "").split(",") if name]
    found = interface_addresses()
    if missing := set(names) - {name for name, _ in found}:
        raise ValueError(
            f"{_INTERFACE_VARIABLE} names {', '.join(sorted(missing))}, and the interfaces with an "
            f"address are {', '.join(sorted({name for name, _ in found})) or 'none'}"
        )
    hosts = [host for name in names for its_name, host in found if its_name == name != "lo"]
    if hosts:
        return TcpAddress(hosts[0], 0)
    return every_interface(0) if _hosts() else loopback_address()


def advertised(bound: Address) -> list[str]:
    """The addresses at which a peer may reach a socket that is bound to this one, best first."""
    if not isinstance(bound, TcpAddress) or bound.host not in _WILDCARDS:
        return [str(bound)]
    hosts = [host for host in _hosts() if ":" in bound.host or ":" not in host]
    routable = [host for host in hosts if "%" not in host]  # that is, not link-local
    return [str(TcpAddress(host, bound.port)) for host in routable or hosts or ["127.0.0.1"]]


def on_each_link(address: Address) -> list[Address]:
    """Return the address once for each of our interfaces, if it is link-local.

    Such an address comes with the name of the peer's interface, which means nothing here.
    """
    if not isinstance(address, TcpAddress) or "%" not in address.host:
        return [address]
    host, _, theirs = address.host.partition("%")
    links = {name for name, own in interface_addresses() if "%" in own} or {theirs}
    return [TcpAddress(f"{host}%{name}", address.port) for name in sorted(links, key=theirs.__ne__)]


def _hosts() -> list[str]:
    """Return this host's addresses except loopback, with those of the default route first."""
    default = []
    with contextlib.suppress(FileNotFoundError, PermissionError):
        table = os.fsdecode(Path("/proc/net/route").read_bytes())
        routes = [line.split() for line in table.splitlines()[1:]]
        default = [route[0] for route in routes if route[1] == route[7] == "00000000"]
    found = sorted(_listed(), key=lambda each: each[0] not in default)
    return [host for _, host in found if not ipaddress.ip_address(host).is_loopback]


def _listed() -> list[tuple[str, str]]:
    """Return no interfaces where a sandbox forbids netlink. Peers on this host need none."""
    try:
        return interface_addresses()
    except OSError as error:
        if error.errno not in (errno.EAFNOSUPPORT, errno.EACCES, errno.EPERM):
            raise
        return []
