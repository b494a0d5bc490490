"""Several hosts that train in step, by MultiWorkerMirroredStrategy."""

import json
import os
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from common.base import command, console, errors
from common.base.backend import tf
from common.base.errors import UserError
from common.hardware.gpus.grants import CVD
from common.hardware.hosts import Hosts
from common.hardware.membership import Membership
from common.hardware.strategy import has_mig_slices

SILENCE_SECONDS = 20  # A peer that cannot be reached for this long is lost.
NCCL = tf.distribute.experimental.CommunicationImplementation.NCCL
RING = tf.distribute.experimental.CommunicationImplementation.RING


class Cluster(Hosts):
    """Joins the cluster. TensorFlow would wait for a missing peer in silence; this names it."""

    def __init__(self, membership: Membership, devices: Sequence[str], patience: float):
        addresses, self.index = membership.addresses, membership.index
        self.count = len(addresses)
        self._peers = [address for i, address in enumerate(addresses) if i != self.index]
        self._closed = threading.Event()
        console.say(f"Host {self.index + 1} of {self.count}: waiting for {', '.join(self._peers)}.")
        console.warn(
            f"anyone who can reach {addresses[self.index]} can run code as you. "
            "Train across hosts only on a network that you trust."
        )
        self._wait_for_peers(addresses[self.index], patience)
        task = {"type": "worker", "index": self.index}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
        on_gpus = "GPU" in devices[0]
        nccl = on_gpus and not has_mig_slices()
        # Left to itself, TensorFlow never takes NCCL between hosts.
        options = tf.distribute.experimental.CommunicationOptions(
            implementation=NCCL if nccl else RING
        )
        self.strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
        threading.Thread(target=self._watch, daemon=True).start()
        if len(self.strategy.extended.worker_devices) != len(devices):
            raise UserError("Across hosts, each process has one CPU device. Drop --cpu_replicas.")
        self._device = f"/job:worker/replica:0/task:{self.index}/device:CPU:0"
        self._sum = tf.function(self._all_reduce, autograph=False)
        shapes = self.gather(len(devices) if on_gpus else 0)
        if len(set(shapes)) > 1:
            raise UserError(f"The hosts have {shapes} GPUs. Give them all the same --gpus.")
        if on_gpus and not self._all_can_use_nccl(nccl):
            console.say("Gradients go through host memory: NCCL needs whole cards, one a process.")
            options.implementation = RING  # Only now, since the hosts confer through the strategy.

    def _all_can_use_nccl(self, we_can: bool) -> bool:
        ours = [card for card in os.environ.get(CVD, "").split(",") if card.startswith("GPU-")]
        cards = b" ".join(self.from_all(" ".join(ours).encode())).split()
        return all(self.gather(we_can)) and len(set(cards)) == len(cards)

    def _all_reduce(self, values: tf.Tensor, key: int) -> tf.Tensor:
        """A group of the hosts' CPUs, with keys far from those that the strategy counts out."""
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

    def _wait_for_peers(self, ours: str, patience: float) -> None:
        """Holds our port, so that the peers can see us too, until TensorFlow takes it over."""
        try:
            listener = socket.create_server(("", int(ours.rpartition(":")[2])))
        except OSError as error:
            raise UserError(
                f"Cannot listen on {ours}: {error.strerror}. Use another port."
            ) from None
        absent, deadline = self._peers, time.monotonic() + patience
        with listener:
            while absent := _unreachable(absent):
                if time.monotonic() > deadline:
                    raise UserError(
                        f"{', '.join(absent)} did not join in {patience:g} s.\nStart the same "
                        "command there and check that the port is open, or raise --peer_wait."
                    )
                time.sleep(0.2)

    def _watch(self) -> None:
        last_seen = dict.fromkeys(self._peers, time.monotonic())
        while not self._closed.wait(2):
            silent, now = _unreachable(self._peers), time.monotonic()
            last_seen |= {peer: now for peer in self._peers if peer not in silent}
            lost = [peer for peer in silent if now - last_seen[peer] > SILENCE_SECONDS]
            if lost and not self._closed.is_set():
                errors.abort(_lost(lost))

    def check(self) -> None:
        time.sleep(1)  # A dying process may not have closed its port yet.
        if lost := _unreachable(self._peers):
            errors.abort(_lost(lost))  # A normal exit would wait for that peer.

    def close(self) -> None:
        self.gather(0)
        self._closed.set()


def _lost(peers: list[str]) -> str:
    return (
        f"Lost {', '.join(peers)}. The last checkpoint is whole.\n"
        f"To resume, run this on every host: {command.to_resume()}"
    )


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=3).close()
    except OSError:
        return False
    return True


def _unreachable(peers: list[str]) -> list[str]:
    with ThreadPoolExecutor() as pool:
        answers = zip(peers, pool.map(_answers, peers), strict=True)
        return [peer for peer, answered in answers if not answered]
