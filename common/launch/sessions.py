"""Applies the device flags to TensorFlow 1 sessions, whose ConfigProto overrides `tf.config`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable

from common.base import internals as core
from common.base.backend import Nest, tf
from common.launch import internals
from common.launch.guard.sitecustomize import translate
from common.launch.remote_session import RemoteSession, key_of
from common.launch.script_devices import ScriptDevices


class Sessions:
    def __init__(self, devices: ScriptDevices):
        self._devices = devices
        self._watched = weakref.WeakKeyDictionary[object, _Watched]()  # Local sessions.
        self._remote = weakref.WeakKeyDictionary[object, RemoteSession]()
        self.used: set[str] = set()  # The labels of the devices on which a session ran an op.
        self.used_worker = False
        self.is_unknown = False  # Whether a session ran on a server that the script chose.

    def install(self) -> None:
        for kind in (tf.compat.v1.Session, tf.compat.v1.InteractiveSession):
            kind.__new__ = staticmethod(self._allocate)
        internals.NEW_SESSION.wrap(self._create)
        internals.RUN_SESSION.wrap(self._run)
        internals.LIST_LOCAL_DEVICES.wrap(self._list_local_devices)

    def config(self, own: tf.compat.v1.ConfigProto | None) -> tf.compat.v1.ConfigProto:
        """A copy of the script's config, with the launcher's value wherever it has none."""
        self._devices.start()
        ours, config = core.context_config(), tf.compat.v1.ConfigProto()
        config.CopyFrom(own or tf.compat.v1.ConfigProto())
        config.allow_soft_placement |= ours.allow_soft_placement
        config.log_device_placement |= ours.log_device_placement
        for name in ("inter_op_parallelism_threads", "intra_op_parallelism_threads"):
            setattr(config, name, getattr(config, name) or getattr(ours, name))
        for kind, count in ours.device_count.items():
            if kind not in config.device_count:
                config.device_count[kind] = count
        gpu_options = config.gpu_options
        gpu_options.allow_growth = True
        visible = ours.gpu_options.visible_device_list
        if gpu_options.visible_device_list:  # These indices count the visible GPUs too.
            count = len(tf.config.list_physical_devices("GPU"))
            chosen, _ = translate(gpu_options.visible_device_list, list(map(str, range(count))))
            visible = ",".join(chosen)
        gpu_options.visible_device_list = visible
        return config

    def _list_local_devices(
        self, original: Callable, session_config: tf.compat.v1.ConfigProto | None = None
    ) -> list[object]:
        """Without a config, this and `tf.test.is_gpu_available` would take all GPU memory."""
        return original(self.config(session_config))

    def _allocate(self, kind: type, *arguments: object, **keywords: object) -> tf.compat.v1.Session:
        self._devices.start()  # If this failed in `__init__`, the destructor would fail too.
        return object.__new__(kind)

    def _create(
        self,
        original: Callable,
        session: tf.compat.v1.Session,
        target: str = "",
        graph: tf.Graph | None = None,
        config: tf.compat.v1.ConfigProto | None = None,
    ) -> None:
        if self._devices.is_configuring or (
            config and not isinstance(config, tf.compat.v1.ConfigProto)
        ):
            return original(session, target, graph, config)  # TensorFlow explains a wrong type.
        config = self.config(config or core.context_config())
        remote = self._devices.remote
        if remote and (not target or target == f"grpc://{self._devices.worker()}"):
            original(session, remote.session_target, graph, _for_worker(config))
            self._remote[session] = RemoteSession(lambda graph: self._local(graph, config))
            return
        original(session, target, graph, config)
        if target:
            self.is_unknown = True
        else:
            self._watched[session] = _Watched(self._devices.labels(config))

    def _local(self, graph: tf.Graph, config: tf.compat.v1.ConfigProto) -> tf.compat.v1.Session:
        config.graph_options.place_pruned_graph = True  # The rest may need the worker's GPU.
        with self._devices.configuring():
            return tf.compat.v1.Session(graph=graph, config=config)

    def _run(
        self,
        original: Callable,
        session: tf.compat.v1.Session,
        fetches: Nest,
        feed_dict: Nest = None,
        options: tf.compat.v1.RunOptions | None = None,
        run_metadata: tf.compat.v1.RunMetadata | None = None,
    ) -> Nest:
        if remote := self._remote.get(session):
            self.used_worker = True
            return remote.run(original, session, fetches, feed_dict, options, run_metadata)
        watched = self._watched.get(session)
        if not watched or self.used.issuperset(watched.labels.values()) or watched.has_run(fetches):
            return original(session, fetches, feed_dict, options, run_metadata)
        # The first run of each set of fetches reports the devices on which its ops were placed.
        reporting, metadata = tf.compat.v1.RunOptions(), run_metadata or tf.compat.v1.RunMetadata()
        reporting.CopyFrom(options or tf.compat.v1.RunOptions())
        reporting.output_partition_graphs = True
        results = original(session, fetches, feed_dict, reporting, metadata)
        for graph in metadata.partition_graphs:
            device = graph.node[0].device.partition("device:")[2] if graph.node else ""
            self.used.add(watched.labels.get(device, ""))
        if not (options and options.output_partition_graphs):
            metadata.ClearField("partition_graphs")
        return results


class _Watched:
    def __init__(self, labels: dict[str, str]):
        self.labels = labels
        self._seen: set[Hashable] = set()

    def has_run(self, fetches: Nest) -> bool:
        """Whether these fetches have run before. From now on, they count as having run."""
        key = key_of(fetches)
        was_seen = key in self._seen
        self._seen.add(key)
        return was_seen


def _for_worker(local: tf.compat.v1.ConfigProto) -> tf.compat.v1.ConfigProto:
    """The worker has set up its own devices and threads."""
    config = tf.compat.v1.ConfigProto()
    config.CopyFrom(local)
    for name in ("device_count", "gpu_options", "inter_op_parallelism_threads"):
        config.ClearField(name)
    config.isolate_session_state = True  # As locally, a new session starts with no variables.
    return config
