"""The worker's one port: it admits one client at a time, and relays that client to TensorFlow."""

import asyncio
import contextlib
import dataclasses
import json
import tempfile
from asyncio import StreamReader, StreamWriter

from common.base import console
from common.base.errors import UserError
from common.hardware.remote import protocol, streams


class Server:
    """A TensorFlow process. Each client gets a new one, and so an empty device."""

    address: str
    tensorflow: str
    gpus: int
    capabilities: list[list[int] | None]

    async def start(self) -> "Server":
        self._folder = tempfile.TemporaryDirectory(prefix="recipes-", dir=protocol.SOCKETS)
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
        return self

    async def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError, AttributeError):
            self.process.kill()
            await self.process.wait()
        with contextlib.suppress(AttributeError):
            self._folder.cleanup()


class Gateway:
    def __init__(self, server: Server, offer: protocol.Offer):
        self._server, self._offer = server, offer
        self._arrivals: asyncio.Queue[tuple[StreamReader, StreamWriter]] = asyncio.Queue()
        self._client = ""  # The address of the one being served, or waiting for TensorFlow.
        self._spare_lines: asyncio.Queue[streams.Stream] = asyncio.Queue()

    async def serve(self, once: bool) -> None:
        """Serves one client after another."""
        while True:
            reader, writer = await self._arrivals.get()
            if not once:
                console.say(f"Serving {self._client}.")
            calls_back = await streams.port_for(self._server.process.pid, self._call_back)
            offer = dataclasses.replace(self._offer, call_back_port=streams.port_of(calls_back))
            writer.write(json.dumps(dataclasses.asdict(offer)).encode() + b"\n")
            parting = asyncio.create_task(_until_silent(reader))
            crash = asyncio.create_task(self._server.process.wait())
            await asyncio.wait([parting, crash], return_when=asyncio.FIRST_COMPLETED)
            if crash.done():
                console.warn(f"the worker's TensorFlow ended with status {crash.result()}.")
            parting.cancel()
            writer.close()
            calls_back.close()
            while not self._spare_lines.empty():
                self._spare_lines.get_nowait().writer.close()
            self._client = ""
            await self._server.stop()
            if once:
                return
            await self._server.start()
            console.say("Ready for the next client.")

    async def accept(self, reader: StreamReader, writer: StreamWriter) -> None:
        peer = (writer.get_extra_info("peername") or ["its owner"])[0]  # Of a Unix socket.
        with (
            contextlib.closing(writer),
            contextlib.suppress(OSError, ValueError, asyncio.CancelledError),
        ):
            opening = await asyncio.wait_for(reader.readline(), 10)
            if opening == protocol.GRPC_PREFACE and peer == self._client:
                tensorflow = await streams.dial(self._server.address)
                tensorflow.writer.write(opening)
                await streams.join(streams.Stream(reader, writer), tensorflow)
            elif opening == protocol.SPARE_LINE and peer == self._client:
                self._spare_lines.put_nowait(streams.Stream(reader, writer))
                await writer.wait_closed()
            elif opening == protocol.GREETING and self._client:
                writer.write(json.dumps({"busy": self._client}).encode() + b"\n")
            elif opening == protocol.GREETING:
                self._client = peer
                self._arrivals.put_nowait((reader, writer))
                while not writer.is_closing():
                    writer.write(b"\n")
                    await asyncio.sleep(protocol.HEARTBEAT_SECONDS)

    async def _call_back(self, tensorflow: streams.Stream) -> None:
        line = await asyncio.wait_for(self._spare_lines.get(), 10)
        line.writer.write(b"\n")
        await streams.join(tensorflow, line)


async def _until_silent(reader: StreamReader) -> None:
    with contextlib.suppress(OSError):
        while await asyncio.wait_for(reader.read(64), protocol.CLIENT_SILENCE_SECONDS):
            pass
