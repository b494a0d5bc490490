"""Starts a TensorFlow server that only its owner can reach.

The server has no authentication, and it listens on a TCP port of every interface, whatever address
it is given. On Linux, no connection to that port ever reaches it, and a Unix socket replaces it:

1. Decoy sockets listen on the port first, and the kernel is told to give them every connection.
2. TensorFlow listens on the same port. SO_REUSEPORT allows that, but only for the same user.
3. Its listening socket is replaced by a Unix socket in a private folder, and the decoys close.
"""

import contextlib
import ctypes
import functools
import os
import socket
import struct
import sys
from collections.abc import Callable, Iterator

import psutil

from common.base import console
from common.base.errors import UserError

_SO_ATTACH_REUSEPORT_CBPF = 51
_RETURN_ZERO = struct.pack("HBBI", 0x06, 0, 0, 0)  # A BPF program that picks the first listener.
_GRPC = {
    "TF_GRPC_REUSE_PORT": "true",
    "GRPC_POLL_STRATEGY": "poll",  # epoll would keep watching the socket that was replaced.
}


def require(trust_network: bool, feature: str) -> None:
    """Raises a UserError if `listen` would leave a port open that the user has not allowed."""
    if not (reason := _obstacle()):
        return
    if not trust_network:
        raise UserError(
            f"{feature} would open a TensorFlow port through which anyone on the network can run "
            f"code as you. It cannot be closed, because {reason}.\n"
            "Use --run_on=HOST, which opens no port. Or add --trust_network, if a firewall blocks "
            "incoming connections or you trust the network, and you trust this machine's users."
        )
    console.warn(f"TensorFlow's port is open to the network and to other users, because {reason}.")


@functools.cache
def _obstacle() -> str:
    if sys.platform != "linux":
        return "this system is not Linux"
    try:
        with contextlib.ExitStack() as stack:
            _decoys(stack)
    except OSError as error:
        return f"this kernel cannot steer connections between sockets ({error.strerror})"
    return ""


def listen(start: Callable[[int], object], path: str) -> str:
    """Calls `start(port)`, which must start the server without waiting for another process.

    Returns the server's address: `path`, or HOST:PORT where `require` has allowed an open port.
    """
    # TensorFlow connects only to loopback ports. gRPC would send even those to $http_proxy.
    os.environ.setdefault("TF_GRPC_DEFAULT_OPTIONS", "grpc.enable_http_proxy=0")
    if _obstacle():
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        start(port)
        return f"127.0.0.1:{port}"
    with contextlib.ExitStack() as stack:
        decoys = _decoys(stack)
        port = decoys[0].getsockname()[1]
        with _environment(_GRPC):
            start(port)
        _replace(_listeners(port) - {decoy.fileno() for decoy in decoys}, path)
    return path


def _decoys(stack: contextlib.ExitStack) -> list[socket.socket]:
    """Returns one listening socket for each address family that gRPC might choose."""
    first = stack.enter_context(socket.create_server(("", 0), reuse_port=True))
    decoys, address = [first], ("", first.getsockname()[1])
    if socket.has_dualstack_ipv6():
        both = socket.create_server(
            address, family=socket.AF_INET6, dualstack_ipv6=True, reuse_port=True
        )
        decoys.append(stack.enter_context(both))
    code = ctypes.create_string_buffer(_RETURN_ZERO)
    program = struct.pack("HP", 1, ctypes.addressof(code))
    for decoy in decoys:
        decoy.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, program)
    return decoys


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    """Sets variables for a moment, so that a script's child processes do not inherit them."""
    before = {name: os.environ[name] for name in values.keys() & os.environ.keys()}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _listeners(port: int) -> set[int]:
    sockets = psutil.Process().net_connections("tcp")
    return {s.fd for s in sockets if s.status == psutil.CONN_LISTEN and s.laddr.port == port}


def _replace(descriptors: set[int], path: str) -> None:
    if not descriptors:
        raise RuntimeError("TensorFlow's listening socket was not found, so it cannot be closed.")
    with socket.socket(socket.AF_UNIX) as private, socket.socket(socket.AF_UNIX) as wake_up:
        private.bind(path)
        private.listen()
        private.setblocking(False)
        wake_up.connect(path)  # Makes a poll that is in progress return.
        for descriptor in descriptors:
            with socket.socket(fileno=os.dup(descriptor)) as public:
                os.dup2(private.fileno(), descriptor, inheritable=False)
                public.shutdown(socket.SHUT_RDWR)
