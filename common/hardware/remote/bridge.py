"""Carries the laptop's TensorFlow to the worker and, for a script, the worker's calls back.

This is a process of its own, because TensorFlow can hold Python's lock while it waits for a reply.
It prints the port to dial, and ends when its standard input does.
"""

import asyncio
import contextlib
import os
import sys

from common.hardware.remote import protocol, streams


async def _bridge(worker: str, laptop: str = "") -> None:
    async def forward(stream: streams.Stream) -> None:
        await streams.join(stream, await streams.dial(worker))

    server = await streams.port_for(os.getppid(), forward)
    print(streams.port_of(server), flush=True)
    asyncio.get_running_loop().add_reader(0, lambda: os._exit(0))
    if laptop:
        with contextlib.suppress(OSError):  # The client reports a lost worker.
            await _answer_calls(worker, laptop)
    await server.serve_forever()


async def _answer_calls(worker: str, laptop: str) -> None:
    """Keeps one spare line open to the worker, which could not dial through NAT or a tunnel."""
    async with asyncio.TaskGroup() as calls:
        while True:
            line = await streams.dial(worker)
            line.writer.write(protocol.SPARE_LINE)
            if not await line.reader.readline():
                return
            calls.create_task(streams.join(line, await streams.dial(laptop)))


if __name__ == "__main__":
    asyncio.run(_bridge(*sys.argv[1:]))
