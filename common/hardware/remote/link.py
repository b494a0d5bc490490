"""Adds a worker to this process's TensorFlow, and takes it away again.

`tf.config.experimental_connect_to_cluster` would open this end's port to all, and keep it so, with
every Python thread frozen, until the worker answered. Here this end starts alone and privately,
once for the life of the process, and workers come and go.
"""

import functools
import subprocess
import tempfile

from tensorflow.python.eager import context

from common.base.backend import quiet, tf
from common.base.errors import UserError
from common.hardware.remote import private, protocol

_NOWHERE = 1  # A port on which only root could listen.


class Link:
    _in_use = False

    @classmethod
    def require_free(cls) -> None:
        if cls._in_use:
            raise UserError(
                "This process has a worker already, or has lost one, and cannot take another.\n"
                "Restart the kernel (or Python) to connect again."
            )

    def __init__(self, worker: str, call_back_port: int):
        """`worker` is the gateway's address. With no `call_back_port`, it cannot reach this end."""
        _, laptop = _own_server()
        command, environ = protocol.python_module("bridge")
        self._bridge = subprocess.Popen(
            [*command, worker, *([laptop] if call_back_port else [])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environ,
            start_new_session=True,  # No signal from the terminal may cut off a save.
        )
        assert self._bridge.stdout
        port = int(self._bridge.stdout.readline())
        Link._in_use = True
        context.update_server_def(_cluster(call_back_port or _NOWHERE, worker=port))

    def cut(self) -> None:
        self._bridge.kill()

    def close(self) -> None:
        if self._bridge.poll() is None:
            context.update_server_def(_cluster(_NOWHERE))
            Link._in_use = False
        self.cut()
        self._bridge.communicate()


def _cluster(localhost: int, **others: int) -> tf.train.ServerDef:
    """Each job's port on loopback, as the other end dials it."""
    ports = {"localhost": localhost, **others}
    jobs = tf.train.ClusterSpec({job: [f"127.0.0.1:{port}"] for job, port in ports.items()})
    return tf.train.ServerDef(
        cluster=jobs.as_cluster_def(),
        job_name="localhost",
        protocol="grpc",
        default_session_config=context.context().config,
    )


@functools.cache
def _own_server() -> tuple[tempfile.TemporaryDirectory[str], str]:
    """The folder of its socket, which lasts as long as this cache, and its address."""

    def start(port: int) -> None:
        with quiet():
            context.ensure_initialized()
            context.set_server_def(_cluster(port))

    folder = tempfile.TemporaryDirectory(prefix="recipes-", dir=protocol.SOCKETS)
    return folder, private.listen(start, f"{folder.name}/client")
