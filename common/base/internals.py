"""Every private TensorFlow and Keras name that the core uses. The launcher has its own module.

A new release may rename any of them, and some would then fail silently. For example, an override
that Keras no longer calls would make it sum the gradients twice. `check` looks for all of them
before any work starts, so add each new name to the tables at the end of this file.
"""

from __future__ import annotations  # Keras 2, which the Estimator uses, lacks some of these types.

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from unittest import mock

from common.base.backend import Nest, keras, tf
from common.base.errors import UserError

TESTED_VERSIONS = "TensorFlow 2.22 with Keras 3.16, and TensorFlow 2.15 for the Estimator"


# The eager context.


def _eager() -> ModuleType:
    from tensorflow.python.eager import context

    return context


def has_started() -> bool:
    """Whether TensorFlow has run an op. From then on, its devices and threads cannot change."""
    return _eager().context()._context_handle is not None


def has_listed_devices() -> bool:
    """Whether TensorFlow has listed its devices. CUDA reads CUDA_VISIBLE_DEVICES only then."""
    return _eager().context()._physical_devices is not None


def local_cpu() -> str:
    """The full name of this process's CPU. Its job and task change when it joins a cluster."""
    return _eager().context().host_address_space() + "/device:CPU:0"


def context_config() -> tf.compat.v1.ConfigProto:
    return _eager().context().config


def start_server(server: tf.train.ServerDef) -> None:
    """Makes this process a task of the cluster that `server` describes."""
    _eager().ensure_initialized()
    _eager().set_server_def(server)


def update_server(server: tf.train.ServerDef) -> None:
    """Adds tasks to the cluster of `start_server`, or removes them."""
    _eager().update_server_def(server)


# Graphs and XLA.


@contextlib.contextmanager
def auto_clustering() -> Iterator[None]:
    """Turns on XLA's auto-clustering for the graphs that this thread calls inside the block.

    XLA then compiles each sequence of ops that it supports, and leaves the others (such as cuDNN's
    and the all-reduce) between them. `tf.config.optimizer.set_jit` would do this for the whole
    process, so evaluation and sampling would be compiled again for every length.
    """
    context = _eager().context()
    usual = context.function_call_options
    context.function_call_options = _clustering_options(usual.config_proto_serialized)
    try:
        yield
    finally:
        context.function_call_options = usual


@functools.cache
def _clustering_options(serialized_config: bytes) -> object:
    config = tf.compat.v1.ConfigProto.FromString(serialized_config)
    options = config.graph_options.optimizer_options
    options.global_jit_level = options.ON_1
    return _eager().FunctionCallOptions(config_proto=config)


def in_xla_context() -> bool:
    """Whether the function that is being traced will be compiled as a whole by XLA."""
    return bool(tf.__internal__.get_enclosing_xla_context())


def xla_dot_in_float32(a: tf.Tensor, b: tf.Tensor, transpose_b: bool = False) -> tf.Tensor:
    """Multiplies two matrices of a narrower type to a float32 result. Needs `in_xla_context`."""
    from tensorflow.compiler.tf2xla.python import xla
    from tensorflow.compiler.xla.xla_data_pb2 import DotDimensionNumbers

    axes = DotDimensionNumbers(
        lhs_contracting_dimensions=[1], rhs_contracting_dimensions=[int(transpose_b)]
    )
    return xla.dot_general(a, b, axes, preferred_element_type=tf.float32, use_v2=True)


def with_autograph(fn: Callable[..., Nest]) -> Callable[..., Nest]:
    """Converts `fn` with AutoGraph, even inside a `tf.function` that has it turned off."""
    autograph = tf.__internal__.autograph
    status = autograph.control_status_ctx()
    return autograph.tf_convert(fn, type(status)(type(status.status).ENABLED))


def called_graph(op: tf.Operation, attribute: str) -> tf.Graph:
    """The graph of the function that an attribute of `op` names, such as a loop's body."""
    from tensorflow.python.ops import control_flow_util_v2

    shapes = [tensor.shape for tensor in op.inputs]
    return control_flow_util_v2.get_func_graph(op, shapes, op.get_attr(attribute).name)


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


# tf.distribute.


def use_new_collective_keys() -> None:
    """Keeps the next MirroredStrategy's all-reduces apart from those of earlier strategies."""
    tf.distribute.MirroredStrategy._collective_key_base += 1000


def disable_peer_checks() -> None:
    """Keeps the next MultiWorkerMirroredStrategy from contacting its peers while it starts."""
    from tensorflow.python.distribute import collective_all_reduce_strategy as collective

    _eager().context().configure_coordination_service(service_type="")
    collective.CollectiveAllReduceExtended._enable_check_health = False


def slurm_hosts(node_list: str) -> list[str]:
    """Expands `n[1-2]` to `["n1", "n2"]`."""
    from tensorflow.python.distribute.cluster_resolver import slurm_cluster_resolver

    return slurm_cluster_resolver.expand_hostlist(node_list)


def slurm_task_counts(tasks_per_node: str) -> list[int]:
    """Expands `2(x2),1` to `[2, 2, 1]`."""
    from tensorflow.python.distribute.cluster_resolver import slurm_cluster_resolver

    return slurm_cluster_resolver.expand_tasks_per_node(tasks_per_node)


# tf.data.


def dataset_inputs(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """A reader such as TextLineDataset reports no inputs, and hides its pipeline in `_impl`."""
    return [dataset._impl] if "_impl" in vars(dataset) else dataset._inputs()


def dataset_tensors(dataset: tf.data.Dataset) -> list[tf.Tensor]:
    """The tensors or file names that `dataset` starts from, if it has no input dataset."""
    fields = {} if dataset_inputs(dataset) else vars(dataset)
    found = tf.nest.flatten([fields.get("_tensors"), fields.get("_filenames")])
    return [each for each in found if isinstance(each, tf.Tensor)]


def dataset_device(dataset: tf.data.Dataset) -> str:
    return dataset._variant_tensor.device


def reshuffles(dataset: tf.data.Dataset) -> bool:
    """Whether the last transformation of `dataset` draws a new random order on each pass."""
    fields = vars(dataset)
    return bool(fields.get("_reshuffle_each_iteration") or fields.get("_rerandomize"))


def inputs_sampled_until_all_end(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """The inputs of `sample_from_datasets(stop_on_empty_dataset=False)`. Otherwise it is empty."""
    return [] if vars(dataset).get("_stop_on_empty_dataset", True) else dataset._data_inputs


def iterator_resource(iterator: tf.data.Iterator) -> tf.Tensor:
    return iterator._iterator_resource


# Keras 3.


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model itself, and its layers at every depth."""
    return list(model._flatten_layers())


def wrapping_random(wrapper: Callable[..., tf.Tensor], *names: str) -> AbstractContextManager[None]:
    """In the block, each of these `keras.random` functions calls `wrapper(function, ...)`."""
    from keras.src.backend.tensorflow import random

    wrapped = {name: functools.partial(wrapper, getattr(random, name)) for name in names}
    return mock.patch.multiple(random, **wrapped)  # type: ignore[call-overload]


def wrapping_moments(wrapper: Callable[..., Nest]) -> AbstractContextManager[object]:
    """In the block, BatchNormalization calls `wrapper(its method, layer, inputs, mask)`."""
    kind = keras.layers.BatchNormalization
    usual = kind._moments
    return mock.patch.object(kind, "_moments", lambda *arguments: wrapper(usual, *arguments))


def moving_averages(optimizer: keras.Optimizer) -> list[tuple[keras.Variable, keras.Variable]]:
    """Each weight and its exponential moving average, if the optimizer has `use_ema`."""
    if not optimizer.use_ema:
        return []
    pairs = zip(
        optimizer._trainable_variables, optimizer._model_variables_moving_average, strict=True
    )
    return [(weight, average) for weight, average in pairs if average is not None]


def producer_of(tensor: keras.KerasTensor) -> keras.Operation:
    """The layer or operation of a functional model that outputs `tensor`."""
    return tensor._keras_history.operation


def skip_all_reduce(optimizer: keras.Optimizer) -> None:
    """Tells the optimizer that its gradients are already summed over the replicas."""
    optimizer._all_reduce_sum_gradients = list


# Each key must exist. Where names follow it, it is a function whose code must use those names.
# That is how we find an instance attribute without creating an instance, which starts TensorFlow.
_EAGER = "tensorflow.python.eager.context"
_DATA = "tensorflow.python.data.ops"
_COLLECTIVE = "tensorflow.python.distribute.collective_all_reduce_strategy"
_SLURM = "tensorflow.python.distribute.cluster_resolver.slurm_cluster_resolver"
_TENSORFLOW_NAMES = {
    f"{_EAGER}:context": "",
    f"{_EAGER}:ensure_initialized": "",
    f"{_EAGER}:set_server_def": "",
    f"{_EAGER}:update_server_def": "",
    f"{_EAGER}:Context.__init__": "_context_handle _physical_devices",
    f"{_EAGER}:Context.config": "",
    f"{_EAGER}:Context.configure_coordination_service": "",
    f"{_EAGER}:Context.function_call_options.fset": "",
    f"{_EAGER}:Context.host_address_space": "",
    f"{_EAGER}:FunctionCallOptions.config_proto_serialized": "",
    f"{_DATA}.directed_interleave_op:_DirectedInterleaveDataset.__init__": (
        "_data_inputs _stop_on_empty_dataset"
    ),
    f"{_DATA}.from_tensor_slices_op:_TensorSliceDataset.__init__": "_tensors",
    f"{_DATA}.readers:_TFRecordDataset.__init__": "_filenames",
    f"{_DATA}.iterator_ops:OwnedIterator._create_iterator": "_iterator_resource",
    f"{_DATA}.random_op:_RandomDataset.__init__": "_rerandomize",
    f"{_DATA}.shuffle_op:_ShuffleDataset.__init__": "_reshuffle_each_iteration",
    f"{_COLLECTIVE}:CollectiveAllReduceExtended._initialize_multi_worker": (
        "_enable_check_health coordination_service"
    ),
    f"{_SLURM}:expand_hostlist": "",
    f"{_SLURM}:expand_tasks_per_node": "",
    "tensorflow.compiler.tf2xla.python.xla:dot_general": "xla_dot_v2",
    "tensorflow.compiler.xla.xla_data_pb2:DotDimensionNumbers": "",
    "tensorflow.python.distribute.mirrored_strategy:MirroredExtended.__init__": (
        "_collective_key_base"
    ),
    "tensorflow.python.ops.control_flow_util_v2:get_func_graph": "",
    "tensorflow:Operation._update_input": "",
    "tensorflow:__internal__.autograph.control_status_ctx": "",
    "tensorflow:__internal__.autograph.tf_convert": "",
    "tensorflow:__internal__.get_enclosing_xla_context": "",
    "tensorflow:data.Dataset._inputs": "",
    "tensorflow:data.Dataset._variant_tensor": "",
    "tensorflow:distribute.MirroredStrategy._collective_key_base": "",
}
_KERAS_3_NAMES = {
    "keras.src.ops.node:KerasHistory.operation": "",
    "keras.src.ops.node:Node.__init__": "_keras_history",
    "keras:Layer._flatten_layers": "",
    "keras.src.backend.tensorflow.random:dropout": "",
    "keras:layers.BatchNormalization.call": "_moments",
    "keras:Optimizer._overwrite_model_variables_with_average_value": (
        "_model_variables_moving_average"
    ),
    "keras:Optimizer.build": "_trainable_variables",
    "keras:Optimizer._backend_update_step": "_all_reduce_sum_gradients",
}


def check() -> None:
    """Raises a UserError if this TensorFlow or Keras lacks one of the names. Runs no op."""
    version = getattr(keras, "__version__", "2")  # `tf.keras` has none in TensorFlow 2.15.
    is_keras_3 = not version.startswith("2") and keras.backend.backend() == "tensorflow"
    names = _TENSORFLOW_NAMES | (_KERAS_3_NAMES if is_keras_3 else {})
    if missing := [name for path, used in names.items() for name in _missing(path, used)]:
        raise UserError(
            f"TensorFlow {tf.__version__} with Keras {version} is not supported, because it lacks "
            f"{', '.join(missing[:3])}.\nThe tested versions are {TESTED_VERSIONS}. "
            "Run `make install` to get them."
        )


def _missing(path: str, used: str) -> list[str]:
    try:
        found = pkgutil.resolve_name(path)
        names_in_code = inspect.unwrap(found).__code__.co_names if used else ()
    except (ImportError, AttributeError):
        return [path.replace(":", ".")]
    return [name for name in used.split() if name not in names_in_code]
