"""Connections to a test host's sockets from another Unix user, or from another host."""

OTHER_USER = 54321

# Greets each address as gRPC does, and prints those that answer.
_GRPC_CLIENT = """if True:
    import contextlib, encodings.idna, os, socket, sys
    _, user, host, *addresses = sys.argv
    os.setuid(int(user))
    for address in addresses:
        family = socket.AF_UNIX if address.startswith("/") else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family) as connection:
            connection.settimeout(20)
            connection.connect(address if address.startswith("/") else (host, int(address)))
            settings = b"\\0\\0\\0\\4" + bytes(5)
            connection.sendall(b"PRI * HTTP/2.0\\r\\n\\r\\nSM\\r\\n\\r\\n" + settings)
            if connection.recv(1):
                print(address)
"""


def listening_ports(host):
    listing = host.start("ss", "-Hltn").communicate()[0]
    return {line.split()[3].rpartition(":")[2] for line in listing.splitlines()}


def listening_paths(host):
    listing = host.start("ss", "-Hlx").communicate()[0]
    return {word for word in listing.split() if word.startswith("/")}


def answering_grpc(visitor, user, address, listeners):
    """The ports at `address`, and the socket paths, that answer `user` of the host `visitor`."""
    out, err = visitor.python("-c", _GRPC_CLIENT, user, address, *listeners).communicate()
    assert not err
    return out.split()
