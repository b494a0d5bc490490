"""Serves this machine's GPU to a recipe or a script that runs on another machine with --remote.

By default, only your own Unix user can connect, directly or through an ssh tunnel. The worker
prints the commands to run on the other machine.
"""

import asyncio
import contextlib
import getpass
import os
import signal
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from common.base import access, console, errors, flags
from common.base.errors import UserError
from common.base.flags import flag
from common.base.settings.devices import GpuSettings
from common.hardware.gpus import acquire, claims
from common.hardware.gpus.choice import Choice
from common.hardware.gpus.installation import as_tensorflow_sees_it, point_xla_at_libdevice
from common.hardware.gpus.inventory import has_bfloat16
from common.hardware.remote import keys, private, protocol, streams
from common.hardware.remote.gateway import Gateway, Server


@dataclass(frozen=True)
class Settings(GpuSettings):
    """The worker."""

    port: int = flag(2222, "Port to listen on. Clients need no other port.", low=1, high=65535)
    listen: str = flag(
        "127.0.0.1",
        "Address to listen on. An address that other hosts can reach needs a key in "
        f"${keys.VARIABLE}, or --trust_network.",
    )
    trust_network: bool = flag(
        False, "Let other hosts connect without a key. They can then run code as you."
    )
    socket: str = flag("", "Listen on this Unix socket, not a port. Its folder must not exist.")
    attached: bool = flag(False, "Serve one client, and exit when stdin closes. ssh:// uses this.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.request.may_be_several:
            raise UserError("A worker serves one device. Start one worker for each GPU.")
        if not self.listen:
            raise UserError("--listen needs an address, such as 0.0.0.0 for all of them.")
        is_local = self.socket or access.is_loopback(self.listen)
        if not (is_local or self.trust_network or os.environ.get(keys.VARIABLE)):
            raise UserError(
                f"--listen={self.listen} would let anyone on the network run code as you.\n"
                "Leave it out and use the ssh tunnel that the worker prints, or set "
                f"{keys.VARIABLE} to the same secret on both machines. If you trust every host and "
                "user on the network, add --trust_network."
            )


@contextlib.contextmanager
def _listen_on_socket(path: Path) -> Iterator[socket.socket]:
    try:
        path.parent.mkdir(0o700)  # A folder that exists might belong to another user.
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


def _listen(settings: Settings) -> contextlib.AbstractContextManager[socket.socket]:
    if settings.socket:
        return _listen_on_socket(Path(settings.socket).expanduser().absolute())
    try:
        return access.listen(settings.listen, settings.port)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {settings.listen} port {settings.port}: {error.strerror}.\n"
            "Choose another --port, or give --listen an address of this machine."
        ) from None


def _required_key(settings: Settings) -> str:
    """The key that clients need, or "" if being the owner's Unix user is enough."""
    wants_key = os.environ.get(keys.VARIABLE) or not access.can_identify_users()
    return keys.load() if wants_key and not settings.socket else ""


def _instructions(listener: socket.socket, settings: Settings, key: str) -> str:
    recipe = "  python -m recipes.shakespeare --remote="
    login = f"{getpass.getuser()}@{socket.gethostname()}"
    name = listener.getsockname()
    address = name if settings.socket else access.host_and_port(*name[:2])
    if settings.socket or access.is_loopback(name[0]):
        # Every user of the other machine could use a forwarded port, but not a forwarded socket.
        tunnel = "~/.recipes-worker.sock"
        lines = [f"On this machine, run:\n{recipe}{address}", "On another machine, run:"]
        lines += [f"  ssh -fN -o StreamLocalBindUnlink=yes -L {tunnel}:{address} {login}"]
        lines += [f"{recipe}{tunnel}"]
    else:
        lines = [f"On the other machine, run:\n{recipe}{address}"]
        if settings.trust_network:
            console.warn(f"anyone who can reach {address} can run code on this machine as you.")
            key = ""
    if key and os.environ.get(keys.VARIABLE):
        lines.insert(0, f"Clients need the same {keys.VARIABLE} in their environment.")
    elif key:
        lines.insert(0, "This system cannot tell which user connects, so clients need a key.")
        lines.insert(-1, f"  export {keys.VARIABLE}=$(ssh {login} cat {keys.key_file()})")
    return "\n".join(lines)


async def _start(server: Server, settings: Settings, claimed: Choice) -> protocol.Offer:
    """Starts TensorFlow, and describes the device that it found."""
    await server.start()
    choice = as_tensorflow_sees_it(claimed, server.gpus, server.capabilities)
    claims.release(gpu.uuid for gpu in claimed.gpus if gpu not in choice.gpus)
    if settings.require_gpus or not settings.attached:  # Otherwise the client prints this.
        acquire.announce(choice, settings.request, settings.require_gpus)
    device, label = ("GPU:0", choice.gpus[0].name) if choice.gpus else ("CPU:0", "CPU")
    why_not_gpu = str(choice.obstacle or choice.reason)
    bfloat16 = has_bfloat16(server.capabilities[: len(choice.gpus)])
    return protocol.Offer(server.tensorflow, device, label, why_not_gpu, choice.cautions, bfloat16)


async def _serve(settings: Settings, claimed: Choice, key: str) -> None:
    serving, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert serving
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, serving.cancel)
    if settings.attached:
        loop.add_reader(0, lambda: os.read(0, 64) or (loop.remove_reader(0), serving.cancel()))
    server = Server()
    try:
        offer = await _start(server, settings, claimed)
        gateway = Gateway(server, offer, key, settings.trust_network)
        with _listen(settings) as listener:
            ready = protocol.READY if settings.attached else _instructions(listener, settings, key)
            await streams.serve(listener, gateway.accept)
            print(ready, flush=True)
            await gateway.serve(once=settings.attached)
    finally:
        await server.stop()


def main() -> None:
    with errors.reported():
        settings = Settings(**flags.parse(Settings, sys.argv, __doc__))
        private.require(settings.trust_network, "The worker")
        key = _required_key(settings)
        request = replace(settings.request, gpus="0" if settings.gpus == "0" else "1")
        claimed = acquire.acquire(request, settings.gpu_wait)
        if claimed.gpus:
            point_xla_at_libdevice()
        with contextlib.suppress(asyncio.CancelledError):
            asyncio.run(_serve(settings, claimed, key))


if __name__ == "__main__":
    main()
