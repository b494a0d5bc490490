"""The laptop's end of --remote. It only ever connects outward, so NAT and tunnels work."""

import contextlib
import json
import socket
import threading
import time
from typing import NoReturn

from common.base import command, console, errors
from common.base.backend import quiet, tf
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings
from common.hardware.remote import loopback, protocol
from common.hardware.remote.ssh import Tunnel

WORKER = "/job:worker/replica:0/task:0/device:"
TIMEOUT_SECONDS = 5


class Connection:
    """Holds the worker for this process, and ends the process if the worker is lost."""

    def __init__(self, address: str, shown: str, tunnel: Tunnel | None = None):
        self._shown, self._tunnel = shown, tunnel
        self._closing = threading.Event()
        self._socket = self._dial(address)
        self.offer = self._read_offer()
        self.device = WORKER + self.offer.device
        self.name = f"{shown} {self.offer.device}"
        host, port = self._socket.getpeername()[:2]  # So that gRPC takes the same route.
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        threading.Thread(target=self._watch, daemon=True).start()

    def _dial(self, address: str) -> socket.socket:
        try:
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

    def _lost(self) -> NoReturn:
        errors.abort(
            f"Lost the worker at {self._shown}. The last checkpoint is whole.\n"
            f"Once it is back, resume with: {command.to_resume()}"
        )

    def check(self) -> None:
        """TensorFlow can notice a loss first. This gives the watcher time to explain it."""
        time.sleep(protocol.HEARTBEAT_SECONDS)

    def close(self) -> None:
        self._closing.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._tunnel:
            self._tunnel.close()


def connect(settings: DeviceSettings) -> Connection:
    if settings.gpus not in ("auto", "0", "1") or len(settings.request.ids) > 1:
        raise UserError("--remote computes on one device. For more, train across hosts.")
    tunnel = Tunnel(settings) if settings.remote.startswith("ssh://") else None
    remote = Connection(tunnel.address if tunnel else settings.remote, settings.remote, tunnel)
    try:
        _accept(remote.offer, settings)
    except UserError:
        remote.close()
        raise
    _join(remote.address)
    return remote


def _accept(offer: protocol.Offer, settings: DeviceSettings) -> None:
    if offer.tensorflow.split(".")[:2] != tf.__version__.split(".")[:2]:
        raise UserError(
            f"{settings.remote} has TensorFlow {offer.tensorflow} and this machine has "
            f"{tf.__version__}.\nRun `make install` at the same commit on both."
        )
    if settings.require_gpus and "GPU" not in offer.device:
        raise UserError(f"--require_gpus: {settings.remote} has no GPU: {offer.why_not_gpu}")
    console.say(f"Computing on the {offer.label} of {settings.remote}: --remote asks for it.")
    if "GPU" not in offer.device:
        console.warn(f"the worker offers no GPU, because {offer.why_not_gpu}")


def _join(worker: str) -> None:
    """`tf.config.experimental_connect_to_cluster`, in two moves.

    The client opens a TensorFlow port too. That function would leave it open to all, with every
    Python thread frozen, until the worker answered. So this starts alone, closes the port, and
    only then adds the worker.
    """
    from tensorflow.python.eager import context

    def cluster(**others: list[str]) -> tf.train.ServerDef:
        jobs = tf.train.ClusterSpec({"localhost": [ours], **others}).as_cluster_def()
        config = context.context().config
        return tf.train.ServerDef(
            cluster=jobs, job_name="localhost", protocol="grpc", default_session_config=config
        )

    ours = f"127.0.0.1:{protocol.free_port()}"
    with quiet():
        context.ensure_initialized()
        context.set_server_def(cluster())
    loopback.close_ports_to_other_hosts()
    context.update_server_def(cluster(worker=[worker]))
