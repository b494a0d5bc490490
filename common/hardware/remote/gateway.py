"""The worker's only port. It admits one client at a time, and connects it to TensorFlow."""

import asyncio
import contextlib
import dataclasses
import hmac
import json
import os
import secrets
import socket
import tempfile

from common.base import access, console
from common.base.errors import UserError
from common.hardware.remote import keys, protocol, streams
from common.hardware.remote.streams import Stream


class Server:
    """A TensorFlow process. Each client gets a new one, so it starts with an empty device."""

    # `start` sets these from the line of JSON that server.py prints.
    address: str
    tensorflow: str
    gpus: int
    capabilities: list[list[int] | None]

    async def start(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="recipes-", dir=protocol.SOCKET_FOLDER)
        command, environ = protocol.python_module("server")
        self.process = await asyncio.create_subprocess_exec(
            *command,
            f"{self._folder.name}/server",
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=environ,
        )
        assert self.process.stdout
        if not (line := await self.process.stdout.readline()):
            raise UserError("TensorFlow did not start here. Run `make install`, then try again.")
        vars(self).update(json.loads(line))

    async def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError, AttributeError):
            self.process.kill()
            await self.process.wait()
        with contextlib.suppress(AttributeError):
            self._folder.cleanup()


class Gateway:
    """With a `key`, clients must have it. Without one, they must be this process's Unix user."""

    def __init__(self, server: Server, offer: protocol.Offer, key: str, trust_network: bool):
        self._server, self._offer = server, offer
        self._key, self._trust_network = key, trust_network
        self._arrivals: asyncio.Queue[Stream] = asyncio.Queue()
        self._callbacks: asyncio.Queue[Stream] = asyncio.Queue()
        self._client = ""  # The address of the client that has the worker, if there is one.
        self._token = secrets.token_hex(16)  # Only that client is told it.

    async def serve(self, once: bool) -> None:
        """Serves one client after another."""
        while True:
            control = await self._arrivals.get()
            if not once:
                console.say(f"Serving {self._client}.")
            await self._serve_client(control)
            self._client, self._token = "", secrets.token_hex(16)
            await self._server.stop()
            if once:
                return
            await self._server.start()
            console.say("Ready for the next client.")

    async def _serve_client(self, control: Stream) -> None:
        callbacks = await streams.serve_process(self._server.process.pid, self._call_back)
        offer = dataclasses.replace(
            self._offer, callback_port=streams.port_of(callbacks), token=self._token
        )
        control.writer.write(protocol.encode(**dataclasses.asdict(offer)))
        left = asyncio.create_task(_until_client_leaves(control))
        crashed = asyncio.create_task(self._server.process.wait())
        await asyncio.wait([left, crashed], return_when=asyncio.FIRST_COMPLETED)
        if crashed.done():
            console.warn(f"the worker's TensorFlow ended with status {crashed.result()}.")
        left.cancel()
        control.writer.close()
        callbacks.close()
        while not self._callbacks.empty():
            self._callbacks.get_nowait().writer.close()

    async def accept(self, stream: Stream) -> None:
        opening = await asyncio.wait_for(stream.reader.readline(), 10)
        if hmac.compare_digest(opening, protocol.opening(protocol.GRPC, self._token)):
            await streams.join(stream, await streams.connect(self._server.address))
        elif hmac.compare_digest(opening, protocol.opening(protocol.CALLBACK, self._token)):
            self._callbacks.put_nowait(stream)
            await stream.writer.wait_closed()
        elif opening == protocol.GREETING and await self._is_allowed(stream):
            await self._greet(stream)

    async def _is_allowed(self, stream: Stream) -> bool:
        connection = stream.writer.get_extra_info("socket")
        if connection.family == socket.AF_UNIX:  # Only the owner can enter the socket's folder.
            return True
        ours, theirs = connection.getsockname()[:2], connection.getpeername()[:2]
        user = access.peer_user(ours, theirs)
        if self._trust_network and user is None and not access.is_loopback(theirs[0]):
            return True
        if self._key:
            return await keys.verify(stream, self._key)
        if user != os.geteuid():
            stream.writer.write(protocol.encode(refused="You are not the owner."))
        return user == os.geteuid()

    async def _greet(self, control: Stream) -> None:
        if self._client:
            control.writer.write(protocol.encode(busy=self._client))
            return
        self._client = (control.writer.get_extra_info("peername") or ["its owner"])[0]
        self._arrivals.put_nowait(control)
        while not control.writer.is_closing():
            control.writer.write(b"\n")
            await asyncio.sleep(protocol.HEARTBEAT_SECONDS)

    async def _call_back(self, tensorflow: Stream) -> None:
        spare = await asyncio.wait_for(self._callbacks.get(), 10)
        spare.writer.write(b"\n")
        await streams.join(tensorflow, spare)


async def _until_client_leaves(control: Stream) -> None:
    with contextlib.suppress(OSError):
        while await asyncio.wait_for(control.reader.read(64), protocol.CLIENT_TIMEOUT_SECONDS):
            pass
