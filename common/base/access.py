"""Listening sockets, and which Unix user is at the other end of a TCP connection."""

import contextlib
import ipaddress
import os
import platform
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

Endpoint = tuple[str, int]  # An IP address and a port.
_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def listen(host: str, port: int) -> socket.socket:
    """An empty `host` means every IPv4 and IPv6 address of this machine."""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, dualstack_ipv6=both)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Send small messages at once.
    return listener


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or _unmapped(host).is_loopback
    except ValueError:
        return False


def host_and_port(host: str, port: int) -> str:
    """HOST:PORT as a client would write it. "All addresses" becomes this machine's name."""
    host = socket.gethostname() if host in ("0.0.0.0", "::") else host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def peer_user(ours: Endpoint, theirs: Endpoint) -> int | None:
    """The ID of the Unix user who holds the other end of a connection, from Linux's socket tables.

    Returns None if that end is on another machine or is closed, or if there are no such tables.
    """
    wanted = [(_unmapped(host), port) for host, port in (theirs, ours)]
    for _ in range(3):  # The kernel can skip a row while other sockets open and close.
        for _slot, local, remote, *_counters, user, _timeout, inode in _sockets_on(theirs[1]):
            # A socket that its process has closed has no inode, and may be listed as root's.
            if [_decoded(local), _decoded(remote)] == wanted and inode != "0":
                return int(user)
    return None


def can_identify_users() -> bool:
    """Whether `peer_user` works on this system. It is tried on a connection to ourselves."""
    if "microsoft" in platform.release().lower():  # WSL relays all Windows users as one user.
        return False
    with (
        contextlib.suppress(OSError),
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as client,
    ):
        return peer_user(client.getpeername(), client.getsockname()) == os.geteuid()
    return False


def _sockets_on(port: int) -> Iterator[list[str]]:
    """The first ten columns of each row of the socket tables that mentions `port`."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6") if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):
            rows = Path(table).read_text().splitlines()
            yield from (row.split()[:10] for row in rows if f":{port:04X} " in row)


def _decoded(column: str) -> tuple[_Address, int]:
    """The tables write an address as 32-bit hexadecimal words, in the machine's byte order."""
    digits, port = column.split(":")
    words = (int(digits[i : i + 8], 16) for i in range(0, len(digits), 8))
    return _unmapped(b"".join(word.to_bytes(4, sys.byteorder) for word in words)), int(port, 16)


def _unmapped(host: str | bytes) -> _Address:
    """An IPv6 socket shows the IPv4 address 127.0.0.1 as ::ffff:127.0.0.1."""
    address = ipaddress.ip_address(host.partition("%")[0] if isinstance(host, str) else host)
    return getattr(address, "ipv4_mapped", None) or address
