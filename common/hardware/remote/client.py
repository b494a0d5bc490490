"""The laptop's end of --remote. It only ever connects outward, so NAT and tunnels work."""

import contextlib
import json
import socket
import threading
import time

from common.base import command, console, errors
from common.base.backend import tf
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings
from common.hardware.remote import protocol
from common.hardware.remote.link import Link
from common.hardware.remote.ssh import Tunnel

WORKER = "/job:worker/replica:0/task:0/device:"
TIMEOUT_SECONDS = 5


class Connection:
    """Holds the worker for this process, and ends the process if the worker is lost."""

    def __init__(self, address: str, shown: str, tunnel: Tunnel | None = None):
        self._shown, self._tunnel = shown, tunnel
        self._closing = threading.Event()
        self._loss = ""
        self._link: Link | None = None
        self.on_loss = lambda: (
            f"The last checkpoint is whole.\nOnce it is back, resume with: {command.to_resume()}"
        )
        self._socket = self._dial(address)
        self.offer = self._read_offer()
        self.device = WORKER + self.offer.device
        self.name = f"{shown} {self.offer.device}"
        self.address = address
        if self._socket.family != socket.AF_UNIX:
            host, port = self._socket.getpeername()[:2]  # So that gRPC takes the same route.
            self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        threading.Thread(target=self._watch, daemon=True).start()

    def join(self, calls_back: bool) -> None:
        """Adds the worker's devices to TensorFlow's."""
        self._link = Link(self.address, self.offer.call_back_port if calls_back else 0)

    def _dial(self, address: str) -> socket.socket:
        try:
            if self._tunnel:
                tunnel = socket.socket(socket.AF_UNIX)
                tunnel.settimeout(TIMEOUT_SECONDS)
                tunnel.connect(address)
                return tunnel
            return socket.create_connection(protocol.split_address(address), TIMEOUT_SECONDS)
        except socket.gaierror:
            cause = "that host name is unknown. Check its spelling"
        except ConnectionRefusedError:
            cause = (
                "nothing listens there. Start `python -m common.worker` on that machine, and "
                "follow what it prints: without --listen it needs a tunnel"
            )
        except OSError as error:
            cause = f"{error.strerror or 'no answer'}. Check the address and any firewall"
        raise UserError(f"Cannot reach a worker at {self._shown}: {cause}.")

    def _read_offer(self) -> protocol.Offer:
        """A worker that is still starting TensorFlow sends empty lines meanwhile."""
        try:
            self._socket.sendall(protocol.GREETING)
            with self._socket.makefile("rb", buffering=0) as lines:
                while (line := lines.readline(10_000)) == b"\n":
                    pass
            answer = json.loads(line)
            if "busy" in answer:
                raise UserError(f"{self._shown} is serving {answer['busy']}. Try again later.")
            return protocol.Offer(**answer)
        except (OSError, ValueError, TypeError):
            if self._tunnel:
                self._tunnel.close()
                raise UserError(
                    f"The worker started on {self._shown}, but ssh could not forward to it.\n"
                    "Its sshd must allow forwarding. --run_on needs none."
                ) from None
            raise UserError(
                f"{self._shown} took the connection, but did not answer as a worker does.\n"
                "Check the port, and that `python -m common.worker` runs behind it."
            ) from None

    def _watch(self) -> None:
        self._socket.settimeout(protocol.WORKER_SILENCE_SECONDS)
        with contextlib.suppress(OSError):
            while self._socket.recv(64):
                self._socket.sendall(b"\n")
        if not self._closing.is_set():
            self._lost()
        elif self._link:
            self._link.cut()  # Or taking leave of a silent worker would never end.

    def _lost(self) -> None:
        self._loss = f"Lost the worker at {self._shown}. {self.on_loss()}"
        if not (console.in_notebook() and self._link):
            errors.abort(self._loss)
        # A kernel holds other work too. With the link cut, TensorFlow's calls fail and do not wait.
        console.say(f"Error: {self._loss}")
        self._link.cut()

    def check(self) -> None:
        """TensorFlow can notice a loss first. This gives the watcher time to explain it."""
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


def connect(address: str, settings: DeviceSettings, calls_back: bool = False) -> Connection:
    """With `calls_back`, the worker may ask this process for tensors, and to run ops."""
    Link.require_free()
    if settings.gpus not in ("auto", "0", "1") or len(settings.request.ids) > 1:
        raise UserError("--remote computes on one device. For more, train across hosts.")
    tunnel = Tunnel(settings) if settings.remote.startswith("ssh://") else None
    remote = Connection(tunnel.address if tunnel else address, address, tunnel)
    try:
        _accept(remote.offer, address, settings)
        remote.join(calls_back)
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
    """Keras orders a GRU's gates for cuDNN only in a CUDA build of TensorFlow, unlike a Mac's.

    The worker would train with two gates swapped, and the saved model be wrong anywhere else.
    """
    build = {**tf.sysconfig.get_build_info(), "is_cuda_build": True, "is_rocm_build": False}
    tf.sysconfig.get_build_info = build.copy
