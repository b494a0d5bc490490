"""Forwards one TCP port, as a NAT or a tunnel does, and can add delay.

python -m tools.relay LISTEN_HOST:PORT TARGET_HOST:PORT [ROUND_TRIP_SECONDS]
"""

import asyncio
import contextlib
import sys
from asyncio import StreamReader, StreamWriter

from common.hardware.remote.protocol import split_address


async def relay(listen: str, target: str, round_trip: str = "0") -> None:
    loop, delay = asyncio.get_running_loop(), float(round_trip) / 2

    async def forward(reader: StreamReader, writer: StreamWriter) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                loop.call_later(delay, writer.write, data)
        loop.call_later(delay, writer.close)

    async def accept(reader: StreamReader, writer: StreamWriter) -> None:
        target_reader, target_writer = await asyncio.open_connection(*split_address(target))
        await asyncio.gather(forward(reader, target_writer), forward(target_reader, writer))

    server = await asyncio.start_server(accept, *split_address(listen))
    print("relaying", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(relay(*sys.argv[1:]))
