"""`python -m common.worker`: claims a card, listens, and serves until it is stopped."""

import asyncio
import contextlib
import getpass
import ipaddress
import os
import signal
import socket
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from common.base import console
from common.base.errors import UserError
from common.base.flags import flag
from common.base.settings.devices import GpuSettings
from common.hardware.gpus import acquire, claims
from common.hardware.gpus.choice import Choice
from common.hardware.gpus.installation import as_tensorflow_sees_it
from common.hardware.gpus.natives import has_bfloat16
from common.hardware.remote import protocol
from common.hardware.remote.gateway import Gateway, Server


@dataclass(frozen=True)
class Settings(GpuSettings):
    """The worker."""

    port: int = flag(2222, "The one port that clients need.", low=1, high=65535)
    listen: str = flag("127.0.0.1", "The address to listen on. Whoever reaches it can run code.")
    socket: str = flag("", "Listen on this Unix socket, in a new private folder, and on no port.")
    attached: bool = flag(False, "Serve one client, and end with standard input, as over ssh.")


@contextlib.contextmanager
def _listen_privately(path: Path) -> Iterator[socket.socket]:
    try:
        path.parent.mkdir(0o700)  # One that exists might be another user's.
    except OSError as error:
        raise UserError(
            f"Cannot make {path.parent}: {error.strerror}. --socket needs a new folder."
        ) from None
    try:
        with socket.create_server(str(path), family=socket.AF_UNIX) as listener:  # type: ignore[arg-type]
            yield listener
    finally:
        path.unlink(missing_ok=True)
        path.parent.rmdir()


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.listen else socket.AF_INET
    try:
        return socket.create_server((settings.listen, settings.port), family=family)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {settings.listen} port {settings.port}: {error.strerror}.\n"
            "Choose another --port, or give --listen an address of this machine."
        ) from None


def _invitation(listener: socket.socket) -> str:
    recipe = "  python -m recipes.shakespeare --remote="
    login = f"{getpass.getuser()}@{socket.gethostname()}"
    if listener.family == socket.AF_UNIX:
        tunnel = f"  ssh -fN -L 2222:{listener.getsockname()} {login}"
        return f"On the other machine, run:\n{tunnel}\n{recipe}127.0.0.1:2222"
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    if address.is_loopback:
        console.warn(
            f"other users of this machine can reach port {port}, and so run code as you.\n"
            f"--remote=ssh://{login} is closed to them, and --run_on opens no port."
        )
        target = f"[{host}]" if address.version == 6 else host
        tunnel = f"  ssh -fN -L {port}:{target}:{port} {login}"
        return f"On the other machine, run:\n{tunnel}\n{recipe}127.0.0.1:{port}"
    console.warn(f"anyone who can reach {host} port {port} can run code on this machine as you.")
    host = socket.gethostname() if address.is_unspecified else host
    return f"On the other machine, run:\n{recipe}{f'[{host}]' if ':' in host else host}:{port}"


async def _serve(settings: Settings, offered: Choice, server: Server) -> None:
    await server.start()
    choice = as_tensorflow_sees_it(offered, server.gpus, server.capabilities)
    claims.release(card.uuid for card in offered.cards if card not in choice.cards)
    if settings.require_gpus or not settings.attached:  # Or the client says as much.
        acquire.announce(choice, settings.request, settings.require_gpus)
    device, label = ("GPU:0", choice.cards[0].name) if choice.cards else ("CPU:0", "CPU")
    why = str(choice.obstacle or choice.reason)
    bfloat16 = has_bfloat16(server.capabilities[: len(choice.cards)])
    offer = protocol.Offer(
        server.tensorflow, device, label, why, cautions=choice.cautions, bfloat16=bfloat16
    )
    gateway = Gateway(server, offer)
    with _listen_privately(Path(settings.socket)) if settings.socket else _listen(settings) as door:
        invitation = protocol.READY if settings.attached else _invitation(door)
        await asyncio.start_server(gateway.accept, sock=door)
        print(invitation, flush=True)
        await gateway.serve(once=settings.attached)


async def _serve_until_stopped(settings: Settings, offered: Choice) -> None:
    server = Server()
    serving = asyncio.create_task(_serve(settings, offered, server))
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, serving.cancel)
    if settings.attached:
        loop.add_reader(0, lambda: os.read(0, 64) or (loop.remove_reader(0), serving.cancel()))
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await serving
    finally:
        await server.stop()


def serve(settings: Settings) -> None:
    if settings.gpus not in ("auto", "0", "1") or len(settings.request.ids) > 1:
        raise UserError("A worker serves one device. Start one worker for each card.")
    if not settings.listen:
        raise UserError("--listen needs an address, such as 0.0.0.0 for all of them.")
    request = replace(settings.request, gpus="0" if settings.gpus == "0" else "1")
    asyncio.run(_serve_until_stopped(settings, acquire.acquire(request, settings.gpu_wait)))
