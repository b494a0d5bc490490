"""Closing TensorFlow's ports to other hosts, where `private` cannot close them to everyone.

Its server has no authentication, and listens on every interface whatever address it is given.
On Linux, a listening socket can be tied to the loopback device after the fact.
"""

import contextlib
import errno
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator

from common.base import console
from common.base.errors import UserError


def _tcp_sockets() -> Iterator[socket.socket]:
    """Duplicates of this process's TCP sockets."""
    for name in os.listdir("/proc/self/fd"):
        try:
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            descriptor = os.dup(int(name))
        except OSError:  # Closed since the listing.
            continue
        try:
            found = socket.socket(fileno=descriptor)
        except OSError:
            os.close(descriptor)
            continue
        with found:
            if found.type == socket.SOCK_STREAM and found.family != socket.AF_UNIX:
                yield found


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host.removeprefix("::ffff:").partition("%")[0]).is_loopback


def _confine() -> None:
    """Ties each listener to loopback, and cuts off any stranger who was quicker than that."""
    ports = set()
    for listener in _tcp_sockets():
        if listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            ports.add(listener.getsockname()[1])
            if not listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    for connection in _tcp_sockets():
        with contextlib.suppress(OSError):  # Not connected.
            accepted = connection.getsockname()[1] in ports
            if accepted and not _is_loopback(connection.getpeername()[0]):
                connection.shutdown(socket.SHUT_RDWR)


def close_ports_to_other_hosts() -> None:
    """Call this as soon as a server has started."""
    if sys.platform != "linux":
        return _cannot("this is not Linux")
    try:
        _confine()
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOPROTOOPT):
            raise UserError(f"Cannot close TensorFlow's port to other hosts: {error}.") from None
        _cannot("this kernel does not let users bind a socket to a device; Linux 5.7 does")


def _cannot(why: str) -> None:
    console.warn(
        f"TensorFlow's own port stays open to the network, because {why}. "
        "Anyone who reaches it can run code as you, so keep a firewall on, or use --run_on."
    )
