"""Forwards a TensorFlow process's gRPC connections, and adds the authentication that they lack.

The relay is a child process, because TensorFlow can hold Python's interpreter lock while it waits
for a reply. It reads its arguments from stdin, so that no secret shows in the list of processes,
and it ends when its stdin is closed.
"""

import asyncio
import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

from common.hardware.remote import keys, protocol, streams
from common.hardware.remote.streams import Stream


class Relay:
    """The parent's handle. `arguments` are those of `_for_client` or `_for_cluster`."""

    def __init__(self, kind: str, pass_fds: Sequence[int] = (), **arguments: object):
        command, environ = protocol.python_module("relay")
        self.process = subprocess.Popen(
            [*command, kind],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=environ,
            pass_fds=pass_fds,
            start_new_session=True,  # Ctrl-C must not cut the connection before the run has saved.
        )
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(protocol.encode(**arguments))
        self.ports: list[int] = json.loads(self.process.stdout.readline())


async def _for_client(worker: str, token: str, own_server: str) -> None:
    """Opens one port that leads to `worker`. The worker can call `own_server`, if it is given."""

    async def connect(purpose: str) -> Stream:
        stream = await streams.connect(worker)
        stream.writer.write(protocol.opening(purpose, token))
        return stream

    async def forward(stream: Stream) -> None:
        await streams.join(stream, await connect(protocol.GRPC))

    async def answer_callbacks() -> None:
        """Keeps a spare connection open, since the worker cannot connect through NAT or ssh."""
        with contextlib.suppress(OSError):  # The client reports a lost worker.
            while await (spare := await connect(protocol.CALLBACK)).reader.readline():
                tasks.create_task(streams.join(spare, await streams.connect(own_server)))

    _report([await streams.serve_process(os.getppid(), forward)])
    async with asyncio.TaskGroup() as tasks:
        if own_server:
            tasks.create_task(answer_callbacks())
        await asyncio.to_thread(sys.stdin.read)
        os._exit(0)


async def _for_cluster(
    listener: int, addresses: list[str], index: int, key: str, own_server: str
) -> None:
    """Opens one port for each host, and admits the other hosts on the socket `listener`."""

    async def forward(peer: int, stream: Stream) -> None:
        connection = await asyncio.to_thread(connect_to_peer, addresses, peer, key)
        await streams.join(stream, Stream(*await asyncio.open_connection(sock=connection)))

    async def admit(stream: Stream) -> None:
        opening = await asyncio.wait_for(stream.reader.readline(), keys.HANDSHAKE_SECONDS)
        scope = _scope(addresses, index)
        if opening == protocol.CLUSTER_GREETING and await keys.verify(stream, key, scope):
            while not os.path.exists(own_server):  # Another host's TensorFlow can start first.
                await asyncio.sleep(0.05)
            await streams.join(stream, await streams.connect(own_server))

    public = await streams.serve(socket.socket(fileno=listener), admit)
    forwarders = (functools.partial(forward, peer) for peer in range(len(addresses)))
    _report([await streams.serve_process(os.getppid(), each) for each in forwarders])
    await asyncio.to_thread(sys.stdin.read)
    public.close()
    shutil.rmtree(os.path.dirname(own_server), ignore_errors=True)
    if open_connections := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(open_connections, timeout=1)  # The last replies may still be unsent.
    os._exit(0)


def connect_to_peer(
    addresses: Sequence[str], peer: int, key: str, timeout: float = keys.HANDSHAKE_SECONDS
) -> socket.socket:
    """An authenticated connection to another host's relay. Raises OSError or ValueError."""
    connection = socket.create_connection(protocol.split_address(addresses[peer]), timeout)
    try:
        connection.sendall(protocol.CLUSTER_GREETING)
        challenge = protocol.receive(connection).get("challenge", "")
        keys.prove(connection, challenge, key, _scope(addresses, peer))
    except BaseException:
        connection.close()
        raise
    return connection


def _scope(addresses: Sequence[str], index: int) -> str:
    """A proof is valid for one host of one cluster, so the user's other jobs stay out too."""
    return f"host {index} of {' '.join(addresses)}"


def _report(servers: list[asyncio.Server]) -> None:
    print(json.dumps([streams.port_of(server) for server in servers]), flush=True)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # A scheduler signals every process of the job.
    given = json.loads(sys.stdin.readline())
    asyncio.run(_for_client(**given) if sys.argv[1] == "client" else _for_cluster(**given))
