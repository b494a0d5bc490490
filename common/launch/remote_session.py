"""A TensorFlow 1 session that runs on a worker, while its files stay on this machine.

A session runs its whole graph on the worker, where a Saver would write to the wrong disk and a
dataset would not find its files. So a second session runs those ops here, and the values are passed
between the two as feeds and fetches.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from common.base.backend import Nest, tf
from common.base.errors import UserError
from common.launch import internals

# These run here, and their outputs are fed to the worker.
_READS = {"IteratorGetNext", "IteratorGetNextSync", "ReadFile", "RestoreV2"}
_ITERATOR_SETUP = {"MakeIterator", "IteratorToStringHandle"}
_TABLE_SETUP = {"InitializeTableV2", "LookupTableImportV2"}  # A dataset may use a table too.
_VARIABLES = {"VarHandleOp", "Variable", "VariableV2"}
# These need this machine too, but cannot be separated from the rest of the graph.
_UNSUPPORTED = {
    *("EagerPyFunc", "PyFunc", "PyFuncStateless", "MatchingFiles", "WriteFile"),
    *("ReaderReadV2", "ReaderReadUpToV2", "InitializeTableFromTextFileV2", "SummaryWriter"),
}


def key_of(fetches: Nest) -> Hashable:
    return tuple(getattr(fetch, "name", None) or str(fetch) for fetch in _flatten(fetches))


def _flatten(fetches: Nest) -> list[Nest]:
    """`tf.nest` sorts a dict's keys, which fails on the fetches of a MonitoredSession."""
    if isinstance(fetches, Mapping):
        fetches = list(fetches.values())
    if isinstance(fetches, list | tuple):
        return [leaf for fetch in fetches for leaf in _flatten(fetch)]
    return tf.nest.flatten(fetches, expand_composites=not isinstance(fetches, tf.Variable))


class _Plan(NamedTuple):
    reads: list[tf.Tensor]
    setup: list[tf.Operation]  # These run in both sessions.
    saves: list[tf.Operation]
    save_path: str  # The name of the tensor that is fed the checkpoint's path.
    is_local: bool  # The run only sets up an iterator.


class RemoteSession:
    def __init__(self, new_local_session: Callable[[tf.Graph], tf.compat.v1.Session]):
        self._new_local_session = new_local_session
        self._local: tf.compat.v1.Session | None = None
        self._checked_ops = 0
        self._plans: dict[Hashable, _Plan] = {}

    def run(
        self,
        run: Callable,
        session: tf.compat.v1.Session,
        fetches: Nest,
        feeds: Nest,
        *options: Nest,
    ) -> Nest:
        """`run` is TensorFlow's own `Session.run`."""
        feeds = dict(feeds or {})
        key = (key_of(fetches), key_of(list(feeds)))
        if key not in self._plans:
            self._forget_jobs(session.graph)
            self._plans[key] = _plan(session.graph, _flatten(fetches), _flatten(list(feeds)))
        plan = self._plans[key]
        if plan.reads or plan.setup:
            self._local = self._local or self._new_local_session(session.graph)
            if plan.is_local:
                return run(self._local, fetches, feeds)
            values, _ = run(self._local, (plan.reads, plan.setup), feeds)
            feeds.update(zip(plan.reads, values, strict=True))
        if plan.saves:
            return self._save(run, session, plan, feeds)
        return run(session, fetches, feeds, *options)

    def _forget_jobs(self, graph: tf.Graph) -> None:
        """Each of the two sessions has one job, and rejects any op that names the other job."""
        ops = graph.get_operations()
        for op in ops[self._checked_ops :]:
            if "/job:" in op.device:
                spec = tf.DeviceSpec.from_string(op.device)
                internals.SET_DEVICE.of(op)(spec.replace(job=None, replica=None, task=None))
        self._checked_ops = len(ops)

    def _save(
        self, run: Callable, session: tf.compat.v1.Session, plan: _Plan, feeds: Nest
    ) -> bytes:
        """Does the work of `Saver.save`, which feeds the checkpoint's path and fetches it back."""
        saves = plan.saves
        path = next(v for k, v in feeds.items() if getattr(k, "name", k) == plan.save_path)
        shards = run(session, [list(op.inputs)[1:] for op in saves], feeds)
        names = [name for shard in shards for name in shard[0]]
        slices = [spec for shard in shards for spec in shard[1]]
        values = [value for shard in shards for value in shard[2:]]
        dtypes = [tensor.dtype for op in saves for tensor in list(op.inputs)[3:]]
        with tf.Graph().as_default() as graph:
            inputs = [tf.compat.v1.placeholder(dtype) for dtype in dtypes]
            save = tf.raw_ops.SaveV2(
                prefix=path, tensor_names=names, shape_and_slices=slices, tensors=inputs
            )
        writer = self._new_local_session(graph)
        try:
            run(writer, save, dict(zip(inputs, values, strict=True)))
        finally:
            writer.close()
        return tf.compat.as_bytes(path)


def _plan(graph: tf.Graph, fetches: Iterable[Nest], feeds: Iterable[Nest]) -> _Plan:
    fed = {graph.as_graph_element(feed).name for feed in feeds}
    ops = _ancestors([graph.as_graph_element(fetch) for fetch in fetches], fed)
    saves = [op for op in ops if op.type == "SaveV2"]
    path_ops = _ancestors([saves[0].inputs[0]], set()) if saves else []
    paths = [tensor.name for op in path_ops for tensor in op.outputs if tensor.name in fed]
    unsupported = [op for op in ops if op.type in _UNSUPPORTED] + ([] if paths else saves)
    if unsupported:
        raise UserError(
            f"The op {unsupported[0].name} needs this machine's files or Python, but the session "
            "runs on the worker.\nUse --run_on, which runs the whole script there."
        )
    types = {op.type for op in ops}
    return _Plan(
        reads=[x for op in ops if op.type in _READS for x in op.outputs if x.name not in fed],
        setup=[op for op in ops if op.type in _ITERATOR_SETUP | _TABLE_SETUP],
        saves=saves,
        save_path=paths[0] if paths else "",
        is_local=bool(types & _ITERATOR_SETUP) and not types & (_VARIABLES | _TABLE_SETUP),
    )


def _ancestors(pending: list[tf.Tensor | tf.Operation], fed: set[str]) -> list[tf.Operation]:
    """The ops that computing `pending` takes, without those that only the local session runs."""
    ops: dict[tf.Operation, None] = {}
    while pending:
        element = pending.pop()
        op = getattr(element, "op", element)
        if element.name not in fed and op not in ops:
            ops[op] = None
            if op.type not in _READS | _ITERATOR_SETUP:
                pending += [*op.inputs, *op.control_inputs]
    return list(ops)
