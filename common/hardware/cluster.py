"""Synchronous training on several hosts, with MultiWorkerMirroredStrategy.

Each host's TensorFlow server is private. The host's public port belongs to a relay, which admits
only processes that have the user's key. With --trust_network, TensorFlow has that port itself.
"""

import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from common.base import access, command, console, errors, internals
from common.base.backend import tf
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings
from common.hardware.gpus.grants import CVD
from common.hardware.hosts import Hosts
from common.hardware.membership import Membership
from common.hardware.remote import keys, private, protocol, relay
from common.hardware.strategy import has_mig_slices

PEER_TIMEOUT_SECONDS = 20  # A peer that cannot be reached for this long is lost.
NCCL = tf.distribute.experimental.CommunicationImplementation.NCCL
RING = tf.distribute.experimental.CommunicationImplementation.RING


class Cluster(Hosts):
    """Joins the cluster. It names a missing peer, for which TensorFlow would wait silently."""

    strategy: tf.distribute.MultiWorkerMirroredStrategy

    def __init__(self, membership: Membership, devices: Sequence[str], settings: DeviceSettings):
        self._addresses, self.index = membership.addresses, membership.index
        self.count = len(self._addresses)
        self._peers = [address for i, address in enumerate(self._addresses) if i != self.index]
        self._closed = threading.Event()
        self._gpus = len(devices) if "GPU" in devices[0] else 0
        # NCCL opens ports of its own, which check no secret. TensorFlow uses it only if asked to.
        nccl = bool(self._gpus) and settings.trust_network and not has_mig_slices()
        self._options = tf.distribute.experimental.CommunicationOptions(
            implementation=NCCL if nccl else RING
        )
        if settings.trust_network:
            self._join_directly(settings.peer_wait)
        else:
            self._join_through_relay(settings.peer_wait)
        threading.Thread(target=self._watch, daemon=True).start()
        if len(self.strategy.extended.worker_devices) != len(devices):
            raise UserError("Across hosts, each process has one CPU device. Drop --cpu_replicas.")
        self._device = f"/job:worker/replica:0/task:{self.index}/device:CPU:0"
        self._sum = tf.function(self._all_reduce, autograph=False)
        if len(set(counts := self.gather(self._gpus))) > 1:
            raise UserError(f"The hosts have {counts} GPUs. Give them all the same --gpus.")
        if self._gpus and not self._all_can_use_nccl(nccl):
            needs = "a whole GPU for each replica" if settings.trust_network else "--trust_network"
            console.say(f"Gradients go through host memory, because NCCL needs {needs}.")
            self._options.implementation = RING

    def _join_directly(self, patience: float) -> None:
        console.warn(f"anyone who can reach {self._addresses[self.index]} can run code as you.")
        with self._listen():  # The peers see this listener until TensorFlow takes the port.
            self._wait_for_peers(_accepts_connections, patience)
        self._start_strategy(self._addresses)

    def _join_through_relay(self, patience: float) -> None:
        private.require(False, "Training on several hosts")
        key = keys.load()
        with self._listen() as listener:
            own_server = tempfile.mkdtemp(prefix="recipes-", dir=protocol.SOCKET_FOLDER) + "/server"
            self._relay = relay.Relay(
                "cluster",
                pass_fds=[listener.fileno()],
                listener=listener.fileno(),
                addresses=self._addresses,
                index=self.index,
                key=key,
                own_server=own_server,
            )
        self._wait_for_peers(lambda peer: self._has_joined(peer, key), patience)

        def start(own_port: int) -> None:
            ports = [own_port if i == self.index else p for i, p in enumerate(self._relay.ports)]
            self._start_strategy([f"127.0.0.1:{port}" for port in ports])

        private.listen(start, own_server)

    def _start_strategy(self, addresses: Sequence[str]) -> None:
        # TensorFlow's coordination service and health check would contact the peers before the
        # server has been made private. `_wait_for_peers` and `_watch` do their work instead.
        internals.disable_peer_checks()
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec({"worker": list(addresses)}),
            task_type="worker",
            task_id=self.index,
            num_accelerators={"GPU": self._gpus},
        )
        self.strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver, self._options)

    def _listen(self) -> socket.socket:
        ours = self._addresses[self.index]
        try:
            return access.listen("", protocol.split_address(ours)[1])
        except OSError as error:
            raise UserError(
                f"Cannot listen on {ours}: {error.strerror}. Use another port."
            ) from None

    def _wait_for_peers(self, has_joined: Callable[[str], bool], patience: float) -> None:
        console.say(f"Host {self.index + 1} of {self.count}: waiting for {', '.join(self._peers)}.")
        absent, deadline = self._peers, time.monotonic() + patience
        while absent := _failing(has_joined, absent):
            if time.monotonic() > deadline:
                raise UserError(
                    f"{', '.join(absent)} did not join in {patience:g} s.\nStart the same command "
                    "there, with the same flags, and check that no firewall blocks the port. To "
                    "wait longer, raise --peer_wait."
                )
            time.sleep(0.2)

    def _has_joined(self, peer: str, key: str) -> bool:
        try:
            index = self._addresses.index(peer)
            relay.connect_to_peer(self._addresses, index, key, timeout=3).close()
        except keys.WrongKey:
            time.sleep(1)  # Lets the peer try us too, so that it reports the same cause.
            raise UserError(
                f"{peer} has another network key, or another list of hosts.\n"
                f"If the hosts do not share a home folder, copy {keys.key_file()} to each of "
                f"them, or set {keys.VARIABLE} to the same secret on all. To train without "
                "authentication, add --trust_network."
            ) from None
        except (OSError, ValueError):
            return False
        return True

    def _all_can_use_nccl(self, we_can: bool) -> bool:
        """NCCL cannot use MIG slices, or a GPU that two processes share."""
        ours = [gpu for gpu in os.environ.get(CVD, "").split(",") if gpu.startswith("GPU-")]
        gpus = b" ".join(self.from_all(" ".join(ours).encode())).split()
        return all(self.gather(we_can)) and len(set(gpus)) == len(gpus)

    def _all_reduce(self, values: tf.Tensor, key: int) -> tf.Tensor:
        """Sums over the hosts' CPUs. The keys are large, so that the strategy never uses them."""
        with tf.device(self._device):
            return tf.raw_ops.CollectiveReduceV2(
                input=values,
                group_size=self.count,
                group_key=2**30,
                instance_key=2**30 + key,
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
            )

    def gather(self, value: int) -> list[int]:
        ours = np.zeros(self.count, np.int64)
        ours[self.index] = value
        return self._sum(ours, 0).numpy().tolist()

    def from_host(self, index: int, data: bytes) -> bytes:
        size = self.gather(len(data))[index]
        padded = (data if self.index == index else b"").ljust(size + 8 - size % 8, b"\0")
        words = np.frombuffer(padded, np.int64)
        return self._sum(words, len(words)).numpy().tobytes()[:size]

    def _watch(self) -> None:
        last_seen = dict.fromkeys(self._peers, time.monotonic())
        while not self._closed.wait(2):
            silent, now = _failing(_accepts_connections, self._peers), time.monotonic()
            last_seen |= {peer: now for peer in self._peers if peer not in silent}
            lost = [peer for peer in silent if now - last_seen[peer] > PEER_TIMEOUT_SECONDS]
            if lost and not self._closed.is_set():
                errors.abort(_lost(lost))

    def check(self) -> None:
        time.sleep(1)  # A dying process may not have closed its port yet.
        if lost := _failing(_accepts_connections, self._peers):
            errors.abort(_lost(lost))  # A normal exit would wait for that peer.

    def close(self) -> None:
        self.gather(0)
        self._closed.set()


def _lost(peers: list[str]) -> str:
    return (
        f"Lost {', '.join(peers)}. The last checkpoint is intact.\n"
        f"To resume, run this on every host: {command.to_resume()}"
    )


def _accepts_connections(address: str) -> bool:
    try:
        socket.create_connection(protocol.split_address(address), timeout=3).close()
    except OSError:
        return False
    return True


def _failing(test: Callable[[str], bool], peers: list[str]) -> list[str]:
    with ThreadPoolExecutor() as pool:
        results = zip(peers, pool.map(test, peers), strict=True)
        return [peer for peer, passed in results if not passed]
