"""Joining connections, for the processes that stand between the two TensorFlows."""

import asyncio
import contextlib
import socket
from asyncio import StreamReader, StreamWriter
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import psutil

from common.hardware.remote import protocol


class Stream(NamedTuple):
    reader: StreamReader
    writer: StreamWriter


async def dial(address: str) -> Stream:
    """`address` is the path of a Unix socket, or HOST:PORT."""
    if address.startswith("/"):
        return Stream(*await asyncio.open_unix_connection(address))
    return Stream(*await asyncio.open_connection(*protocol.split_address(address)))


async def join(one: Stream, other: Stream) -> None:
    await asyncio.gather(_pump(one.reader, other.writer), _pump(other.reader, one.writer))


async def _pump(reader: StreamReader, writer: StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 20):
            writer.write(data)
            await writer.drain()


async def port_for(pid: int, serve: Callable[[Stream], Awaitable[None]]) -> asyncio.Server:
    """A loopback port that hangs up on all but one process. TensorFlow dials nothing but TCP."""

    async def accept(reader: StreamReader, writer: StreamWriter) -> None:
        with (
            contextlib.closing(writer),
            contextlib.suppress(OSError, psutil.Error, asyncio.CancelledError),
        ):
            if _comes_from(pid, writer.get_extra_info("socket")):
                await serve(Stream(reader, writer))

    return await asyncio.start_server(accept, "127.0.0.1", 0)


def port_of(server: asyncio.Server) -> int:
    return server.sockets[0].getsockname()[1]


def _comes_from(pid: int, accepted: socket.socket) -> bool:
    ends = [accepted.getpeername(), accepted.getsockname()]
    return any(
        [(end.ip.removeprefix("::ffff:"), end.port) for end in (found.laddr, found.raddr)] == ends
        for found in psutil.Process(pid).net_connections("tcp")
        if found.raddr
    )
