"""Adds a worker's devices to this process's TensorFlow, and removes them again.

`tf.config.experimental_connect_to_cluster` would open a port on this machine to everyone. It would
keep that port open, with every Python thread frozen, until the worker answered. Instead, this
process starts a private server once, and then updates its cluster as workers come and go.
"""

import functools
import tempfile

from common.base import internals
from common.base.backend import quiet, tf
from common.base.errors import UserError
from common.hardware.remote import private, protocol
from common.hardware.remote.relay import Relay

_UNUSED_PORT = 1  # Only root could listen on it.


class Link:
    _in_use = False

    @classmethod
    def require_free(cls) -> None:
        if cls._in_use:
            raise UserError(
                "This process already has a worker, or has lost one, so it cannot use another.\n"
                "Restart the kernel (or Python) to connect again."
            )

    def __init__(self, worker: str, offer: protocol.Offer, callbacks: bool):
        """`worker` is the gateway's address. It can call this process only with `callbacks`."""
        _, own_server = _own_server()
        self._relay = Relay(
            "client", worker=worker, token=offer.token, own_server=own_server if callbacks else ""
        )
        (self.port,) = self._relay.ports
        Link._in_use = True
        own_port = offer.callback_port if callbacks else _UNUSED_PORT
        internals.update_server(_cluster(own_port, worker=self.port))

    def cut(self) -> None:
        """Makes TensorFlow's calls to the worker fail instead of waiting."""
        self._relay.process.kill()

    def close(self) -> None:
        if self._relay.process.poll() is None:
            internals.update_server(_cluster(_UNUSED_PORT))
            Link._in_use = False
        self.cut()
        self._relay.process.communicate()


def _cluster(localhost: int, **others: int) -> tf.train.ServerDef:
    """Each argument is a job's loopback port, on the machine that connects to that job."""
    ports = {"localhost": localhost, **others}
    jobs = tf.train.ClusterSpec({job: [f"127.0.0.1:{port}"] for job, port in ports.items()})
    return tf.train.ServerDef(
        cluster=jobs.as_cluster_def(),
        job_name="localhost",
        protocol="grpc",
        default_session_config=internals.context_config(),
    )


@functools.cache
def _own_server() -> tuple[tempfile.TemporaryDirectory[str], str]:
    """Returns the folder of the server's socket, which this cache keeps alive, and its address."""

    def start(port: int) -> None:
        with quiet():
            internals.start_server(_cluster(port))

    folder = tempfile.TemporaryDirectory(prefix="recipes-", dir=protocol.SOCKET_FOLDER)
    return folder, private.listen(start, f"{folder.name}/client")
