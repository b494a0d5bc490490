"""Starts a TensorFlow server that only its owner can reach.

The server has no authentication, and listens on a TCP port of every interface whatever it is told.
On Linux, no connection to that port ever reaches it, and a Unix socket then takes the port's place:

1. Decoys listen on the port first, and the kernel is told to give them every connection.
2. TensorFlow joins them on that port, which SO_REUSEPORT allows to the same user alone.
3. Its listening socket is replaced by a Unix socket in a private folder, and the decoys close.
"""

import contextlib
import ctypes
import os
import socket
import struct
import sys
from collections.abc import Callable, Iterator

import psutil

from common.base import console
from common.hardware.remote import loopback, protocol

_SO_ATTACH_REUSEPORT_CBPF = 51
_RETURN_ZERO = struct.pack("HBBI", 0x06, 0, 0, 0)  # A BPF program that picks the first listener.
_GRPC = {
    "TF_GRPC_REUSE_PORT": "true",
    "GRPC_POLL_STRATEGY": "poll",  # epoll would go on watching the socket that was replaced.
}


def listen(start: Callable[[int], object], path: str) -> str:
    """Calls `start(port)`. Returns where the server can be reached: `path`, or else HOST:PORT."""
    # Both ends only ever dial loopback, which gRPC would otherwise ask $http_proxy for.
    os.environ.setdefault("TF_GRPC_DEFAULT_OPTIONS", "grpc.enable_http_proxy=0")
    with contextlib.ExitStack() as stack:
        try:
            decoys = _decoys(stack)
        except OSError as error:
            stack.close()
            return _listen_openly(start, error)
        port = decoys[0].getsockname()[1]
        with _environment(_GRPC):
            start(port)
        _replace(_listeners(port) - {decoy.fileno() for decoy in decoys}, path)
    return path


def _decoys(stack: contextlib.ExitStack) -> list[socket.socket]:
    """One for each address family that gRPC might choose."""
    if sys.platform != "linux":
        raise OSError("this is not Linux")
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
    """The processes that a script starts should not inherit these."""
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
    with socket.socket(socket.AF_UNIX) as private, socket.socket(socket.AF_UNIX) as knock:
        private.bind(path)
        private.listen()
        private.setblocking(False)
        knock.connect(path)  # A poll that is under way needs a reason to return.
        for descriptor in descriptors:
            with socket.socket(fileno=os.dup(descriptor)) as public:
                os.dup2(private.fileno(), descriptor, inheritable=False)
                public.shutdown(socket.SHUT_RDWR)


def _listen_openly(start: Callable[[int], object], why: OSError) -> str:
    port = protocol.free_port()
    start(port)
    loopback.close_ports_to_other_hosts()
    console.warn(
        f"other users of {socket.gethostname()} can reach TensorFlow's port {port}, and so run "
        f"code as you. It cannot be closed to them: {why.strerror or why}.\n"
        "If you do not trust them, use --run_on, which opens no port."
    )
    return f"127.0.0.1:{port}"
