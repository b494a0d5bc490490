"""Asyncio connections, for the processes that forward traffic between two TensorFlow processes."""

import asyncio
import contextlib
import socket
from asyncio import StreamReader, StreamWriter
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import psutil

from common.base import access
from common.hardware.remote import protocol


class Stream(NamedTuple):
    reader: StreamReader
    writer: StreamWriter


Handler = Callable[[Stream], Awaitable[None]]


async def connect(address: str) -> Stream:
    """`address` is the path of a Unix socket, or HOST:PORT."""
    if address.startswith("/"):
        return Stream(*await asyncio.open_unix_connection(address))
    return Stream(*await asyncio.open_connection(*protocol.split_address(address)))


async def serve(listener: socket.socket, handle: Handler) -> asyncio.Server:
    """Calls `handle` for each connection. One that breaks or sends nonsense is just closed."""

    async def accept(reader: StreamReader, writer: StreamWriter) -> None:
        ignored = (OSError, ValueError, psutil.Error, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ignored):
            await handle(Stream(reader, writer))

    return await asyncio.start_server(accept, sock=listener)


async def serve_process(pid: int, handle: Handler) -> asyncio.Server:
    """Opens a loopback port that only one process can use. TensorFlow connects only over TCP."""

    async def check(stream: Stream) -> None:
        if _comes_from(pid, stream.writer.get_extra_info("socket")):
            await handle(stream)

    return await serve(access.listen("127.0.0.1", 0), check)


def port_of(server: asyncio.Server) -> int:
    return server.sockets[0].getsockname()[1]


def _comes_from(pid: int, accepted: socket.socket) -> bool:
    ends = [accepted.getpeername(), accepted.getsockname()]
    return any(
        [(end.ip.removeprefix("::ffff:"), end.port) for end in (found.laddr, found.raddr)] == ends
        for found in psutil.Process(pid).net_connections("tcp")
        if found.raddr
    )


async def join(one: Stream, other: Stream) -> None:
    """Copies data in both directions until either end closes."""
    await asyncio.gather(_copy(one, other), _copy(other, one))


async def _copy(source: Stream, target: Stream) -> None:
    with contextlib.suppress(OSError):
        with contextlib.closing(target.writer):
            while data := await source.reader.read(1 << 20):
                target.writer.write(data)
                await target.writer.drain()
        await target.writer.wait_closed()
