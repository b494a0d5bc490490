"""The client's side of --remote. It only connects outward, so it works through NAT and ssh."""

import contextlib
import os
import socket
import threading
import time

from common.base import access, command, console, errors
from common.base.backend import tf
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings
from common.hardware.remote import keys, private, protocol
from common.hardware.remote.link import Link
from common.hardware.remote.ssh import Tunnel

WORKER = "/job:worker/replica:0/task:0/device:"  # The prefix of the worker's device names.
TIMEOUT_SECONDS = 5


class Connection:
    """Reserves the worker for this process, and ends the process if the worker is lost."""

    def __init__(self, remote: str, tunnel: Tunnel | None = None):
        self._remote, self._tunnel = remote, tunnel
        self._closing = threading.Event()
        self._loss = ""
        self._link: Link | None = None
        self.on_loss = lambda: (
            "The last checkpoint is intact.\n"
            f"When the worker is back, resume with: {command.to_resume()}"
        )
        self._address = tunnel.address if tunnel else remote
        if "/" in self._address and "://" not in self._address:
            self._address = os.path.abspath(os.path.expanduser(self._address))
        with contextlib.ExitStack() as on_failure:
            if tunnel:
                on_failure.callback(tunnel.close)
            self._socket = on_failure.enter_context(_connect(self._address))
            self.offer = self._read_offer()
            on_failure.pop_all()
        self.device = WORKER + self.offer.device
        self.name = f"{remote} {self.offer.device}"
        threading.Thread(target=self._watch, daemon=True).start()

    def join(self, callbacks: bool) -> None:
        """Adds the worker's devices to TensorFlow's."""
        peer = self._socket.getpeername()  # Not the host name, which may have other addresses too.
        address = access.host_and_port(*peer[:2]) if isinstance(peer, tuple) else self._address
        self._link = Link(address, self.offer, callbacks)

    @property
    def session_target(self) -> str:
        """The `target` for a `tf.compat.v1.Session` that runs on the worker."""
        assert self._link
        return f"grpc://127.0.0.1:{self._link.port}"

    def _read_offer(self) -> protocol.Offer:
        try:
            self._socket.sendall(protocol.GREETING)
            reply = protocol.receive(self._socket)
            if "refused" in reply:
                raise UserError(
                    f"The worker at {self._remote} accepts only the Unix user who started it.\n"
                    "Connect as that user, or start a worker of your own on another --port."
                )
            if _belongs_to_another_user(self._address, self._socket):
                raise UserError(
                    f"{self._remote} belongs to another user of this machine, who would receive "
                    "your data.\nStart your worker, or your tunnel, on another port."
                )
            if "challenge" in reply:
                keys.prove(self._socket, reply["challenge"], keys.load())
                reply = protocol.receive(self._socket)
            if "busy" in reply:
                raise UserError(f"{self._remote} is serving {reply['busy']}. Try again later.")
            return protocol.Offer(**reply)  # type: ignore[arg-type]
        except keys.WrongKey:
            raise UserError(
                f"The worker at {self._remote} needs its key, and this machine does not have it.\n"
                f"Set {keys.VARIABLE} to the worker's key, as the worker said when it started."
            ) from None
        except (OSError, ValueError, TypeError):
            if self._tunnel:
                raise UserError(
                    f"The worker started on {self._remote}, but ssh could not forward to it.\n"
                    "Allow forwarding in that machine's sshd, or use --run_on, which needs none."
                ) from None
            raise UserError(
                f"{self._remote} accepted the connection, but did not answer as a worker does.\n"
                "Check the port, and that `python -m common.worker` runs there, from the same "
                "version of this project."
            ) from None

    def _watch(self) -> None:
        self._socket.settimeout(protocol.WORKER_TIMEOUT_SECONDS)
        with contextlib.suppress(OSError):
            while self._socket.recv(64):
                self._socket.sendall(b"\n")
        if not self._closing.is_set():
            self._lost()
        elif self._link:
            self._link.cut()  # Otherwise closing would wait forever for a silent worker.

    def _lost(self) -> None:
        self._loss = f"Lost the worker at {self._remote}. {self.on_loss()}"
        if not (console.in_notebook() and self._link):
            errors.abort(self._loss)
        console.say(f"Error: {self._loss}")  # A notebook's kernel holds other work, so it stays.
        self._link.cut()

    def check(self) -> None:
        """Raises a UserError if the worker is lost. TensorFlow can notice that before we do."""
        time.sleep(protocol.HEARTBEAT_SECONDS)
        if self._loss:
            raise UserError(self._loss)

    def close(self) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        if self._link:
            self._link.close()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._tunnel:
            self._tunnel.close()


def _connect(address: str) -> socket.socket:
    try:
        if not address.startswith("/"):
            return socket.create_connection(protocol.split_address(address), TIMEOUT_SECONDS)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(TIMEOUT_SECONDS)
            connection.connect(address)
            return connection.dup()
    except socket.gaierror:
        raise UserError(f"Cannot reach a worker at {address}: that host name is unknown.") from None
    except (ConnectionRefusedError, FileNotFoundError):
        cause = "nothing listens there"
    except OSError as error:
        cause = f"{error.strerror or error}. Check the address and any firewall"
    raise UserError(f"Cannot reach a worker at {address}: {cause}.\n{_how_to_start(address)}")


def _how_to_start(address: str) -> str:
    if address.startswith("/"):
        return "Start the worker with `make worker`, and open the ssh tunnel that it prints."
    host, port = protocol.split_address(address)
    if access.is_loopback(host):
        return (
            f"Start the worker with `python -m common.worker --port={port}` (or `make worker`). If "
            "it runs on another machine, also open the ssh tunnel that it prints."
        )
    everywhere = "::" if ":" in host else "0.0.0.0"
    return (
        f"Use --remote=ssh://{host}, which starts a worker for you. Or set {keys.VARIABLE} to the "
        f"same secret on both machines, and start the worker (`make worker`) on {host} like this:\n"
        f"  python -m common.worker --listen={everywhere} --port={port}"
    )


def _belongs_to_another_user(address: str, connection: socket.socket) -> bool:
    """Another user may have taken the port first. Root forwards ports for containers."""
    if connection.family == socket.AF_UNIX:
        user: int | None = os.stat(address).st_uid
    else:
        user = access.peer_user(connection.getsockname()[:2], connection.getpeername()[:2])
    return user not in (None, 0, os.geteuid())


def connect(address: str, settings: DeviceSettings, callbacks: bool = False) -> Connection:
    """With `callbacks`, the worker may ask this process for tensors, and to run ops."""
    Link.require_free()
    if settings.request.may_be_several:
        raise UserError("A remote worker has one device. To use more, use --run_on.")
    private.require(settings.trust_network, "Computing on a remote worker")
    remote = Connection(address, Tunnel(settings) if settings.remote.startswith("ssh://") else None)
    try:
        _accept(remote.offer, address, settings)
        remote.join(callbacks)
    except BaseException:
        remote.close()
        raise
    if "GPU" in remote.device:
        _order_gates_for_cudnn()
    return remote


def _accept(offer: protocol.Offer, address: str, settings: DeviceSettings) -> None:
    if offer.tensorflow.split(".")[:2] != tf.__version__.split(".")[:2]:
        raise UserError(
            f"{address} has TensorFlow {offer.tensorflow} and this machine has "
            f"{tf.__version__}.\nRun `make install` at the same commit on both."
        )
    if settings.require_gpus and "GPU" not in offer.device:
        raise UserError(f"--require_gpus: {address} has no GPU: {offer.why_not_gpu}")
    source = "--remote" if settings.remote else "TF_CONFIG"
    console.say(f"Computing on the {offer.label} of {address}: {source} asks for it.")
    if "GPU" not in offer.device:
        console.warn(f"the worker offers no GPU, because {offer.why_not_gpu}")
    for caution in offer.cautions:
        console.warn(f"on {address}, {caution}")


def _order_gates_for_cudnn() -> None:
    """Keras reorders a GRU's gates for cuDNN only if the local TensorFlow is a CUDA build.

    With another build, such as a Mac's, the worker would train with two gates swapped, and the
    saved model would be wrong on any other device.
    """
    build = {**tf.sysconfig.get_build_info(), "is_cuda_build": True, "is_rocm_build": False}
    tf.sysconfig.get_build_info = build.copy
