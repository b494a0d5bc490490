"""The worker's one port: it admits one client at a time, and relays that client to TensorFlow."""

import asyncio
import contextlib
import dataclasses
import json
import os
import sys
from asyncio import StreamReader, StreamWriter
from pathlib import Path

from common.base import console
from common.base.errors import UserError
from common.hardware.remote import protocol


class Server:
    """A TensorFlow process. Each client gets a new one, and so an empty device."""

    port: int
    tensorflow: str
    gpus: int

    async def start(self) -> "Server":
        root = str(Path(__file__).parents[3])
        path = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
        self.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "common.hardware.remote.server"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": path},
        )
        assert self.process.stdout
        if not (line := await self.process.stdout.readline()):
            raise UserError("TensorFlow did not start here. Run `make install`, then try again.")
        vars(self).update(json.loads(line))
        return self

    async def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError, AttributeError):
            self.process.kill()
            await self.process.wait()


class Gateway:
    def __init__(self, server: Server, offer: protocol.Offer):
        self._server, self._offer = server, offer
        self._arrivals: asyncio.Queue[tuple[StreamReader, StreamWriter]] = asyncio.Queue()
        self._client = ""  # The address of the one being served, or waiting for TensorFlow.

    async def serve(self, once: bool) -> None:
        """Serves one client after another."""
        while True:
            reader, writer = await self._arrivals.get()
            if not once:
                console.say(f"Serving {self._client}.")
            writer.write(json.dumps(dataclasses.asdict(self._offer)).encode() + b"\n")
            parting = asyncio.create_task(_until_silent(reader))
            crash = asyncio.create_task(self._server.process.wait())
            await asyncio.wait([parting, crash], return_when=asyncio.FIRST_COMPLETED)
            if crash.done():
                console.warn(f"the worker's TensorFlow ended with status {crash.result()}.")
            parting.cancel()
            writer.close()
            self._client = ""
            await self._server.stop()
            if once:
                return
            await self._server.start()
            console.say("Ready for the next client.")

    async def accept(self, reader: StreamReader, writer: StreamWriter) -> None:
        peer = writer.get_extra_info("peername")[0]
        with (
            contextlib.closing(writer),
            contextlib.suppress(OSError, ValueError, asyncio.CancelledError),
        ):
            opening = await asyncio.wait_for(reader.readline(), 10)
            if opening == protocol.GRPC_PREFACE and peer == self._client:
                await self._relay(opening, reader, writer)
            elif opening == protocol.GREETING and self._client:
                writer.write(json.dumps({"busy": self._client}).encode() + b"\n")
            elif opening == protocol.GREETING:
                self._client = peer
                self._arrivals.put_nowait((reader, writer))
                while not writer.is_closing():
                    writer.write(b"\n")
                    await asyncio.sleep(protocol.HEARTBEAT_SECONDS)

    async def _relay(self, opening: bytes, reader: StreamReader, writer: StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._server.port)
        to_server.write(opening)
        await asyncio.gather(_pump(reader, to_server), _pump(from_server, writer))


async def _until_silent(reader: StreamReader) -> None:
    with contextlib.suppress(OSError):
        while await asyncio.wait_for(reader.read(64), protocol.CLIENT_SILENCE_SECONDS):
            pass


async def _pump(reader: StreamReader, writer: StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 20):
            writer.write(data)
            await writer.drain()
