"""Every private TensorFlow and Keras name that the launcher uses.

A new release may rename one, or stop calling one that the launcher replaces. A feature could then
fail with no error. So each feature calls `require` on its names before it uses any.
"""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from common.base import internals
from common.base.backend import Nest, keras, tf
from common.base.errors import UserError
from common.launch import patching


@dataclass(frozen=True)
class Private:
    path: str  # As `pkgutil.resolve_name` takes it.
    parameters: str = ""  # The names with which the function's signature must begin.
    used_by: str = ""  # A function whose code must mention the name.
    on_instance: bool = False  # The name is an instance attribute, so only `used_by` can show it.

    @property
    def name(self) -> str:
        return self.path.replace(":", ".").rpartition(".")[2]

    def get(self) -> Nest:
        return pkgutil.resolve_name(self.path)

    def of(self, instance: object) -> Nest:
        return getattr(instance, self.name)

    def wrap(self, wrapper: Callable[..., object]) -> None:
        owner = pkgutil.resolve_name(self.path.removesuffix(self.name).rstrip(".:"))
        patching.wrap(owner, self.name, wrapper)

    def is_as_expected(self) -> bool:
        try:
            found = None if self.on_instance else self.get()
            expected = self.parameters.split()
            actual = list(inspect.signature(found).parameters) if found and expected else []
            user = self.used_by and inspect.unwrap(pkgutil.resolve_name(self.used_by))
            is_used = not user or self.name in _names_in(user.__code__)
        except (ImportError, AttributeError):
            return False
        return is_used and actual[: len(expected)] == expected


def _names_in(code: Nest) -> set[str]:
    nested = [_names_in(constant) for constant in code.co_consts if inspect.iscode(constant)]
    return set(code.co_names).union(*nested)


def require(names: tuple[Private, ...], feature: str) -> None:
    if changed := [name.path.replace(":", ".") for name in names if not name.is_as_expected()]:
        raise UserError(
            f"The launcher cannot {feature} on TensorFlow {tf.__version__} with Keras "
            f"{keras.__version__}, because {changed[0]} has changed.\n"
            f"The tested versions are {internals.TESTED_VERSIONS}. Run `make install` to get them."
        )


_CONTEXT = "tensorflow.python.eager.context:Context"
_DISTRIBUTE = "tensorflow.python.distribute.distribute_lib"
_OPS = "tensorflow.python.ops"
_FUNCTION = "tensorflow.python.eager.polymorphic_function"
_TRAINER_MODULE = "keras.src.backend.tensorflow.trainer"
_TRAINER = f"{_TRAINER_MODULE}:Trainer"

FOR_EVERY_SCRIPT = (
    LIST_DEVICES := Private(f"{_CONTEXT}._initialize_physical_devices"),
    START_CONTEXT := Private(f"{_CONTEXT}.ensure_initialized"),
    SET_VISIBLE_DEVICES := Private(f"{_CONTEXT}.set_visible_devices"),
    SET_MEMORY_GROWTH := Private(f"{_CONTEXT}.set_memory_growth"),
    SET_LOGICAL_DEVICES := Private(f"{_CONTEXT}.set_logical_device_configuration"),
    START_CLIENT_SERVER := Private(f"{_CONTEXT}.set_server_def"),
    START_COLLECTIVE_SERVER := Private(f"{_CONTEXT}.enable_collective_ops"),
    LIST_LOCAL_DEVICES := Private(
        "tensorflow.python.client.device_lib:list_local_devices", "session_config"
    ),
    NEW_SESSION := Private(
        "tensorflow.python.client.session:BaseSession.__init__", "self target graph config"
    ),
    RUN_SESSION := Private(
        "tensorflow.python.client.session:BaseSession.run",
        "self fetches feed_dict options run_metadata",
    ),
    NEW_VARIABLE := Private(f"{_OPS}.variables:VariableMetaclass.__call__"),
    NEW_STRATEGY := Private(f"{_DISTRIBUTE}:StrategyBase.__init__", "self extended"),
    IS_MULTI_WORKER := Private(f"{_DISTRIBUTE}:StrategyExtendedV2._in_multi_worker_mode"),
)

FOR_KERAS_STEPS = (
    MAKE_FUNCTION := Private(
        f"{_TRAINER}._make_function", "self step_function", f"{_TRAINER}.make_train_function"
    ),
    MAKE_PREDICT_FUNCTION := Private(f"{_TRAINER}.make_predict_function", "self force"),
    CONVERT_OPTIONALS := Private(f"{_TRAINER}._autoconvert_optionals", "self step_func"),
    CONCAT := Private(f"{_TRAINER_MODULE}:concat", "tensors"),
)

FOR_SEVERAL_DEVICES = (
    *FOR_KERAS_STEPS,
    ADD_FUNCTION := Private("tensorflow:Graph._add_function_recursive", "self function"),
    FUNCTIONS := Private(
        "tensorflow:Graph._functions", used_by="tensorflow:Graph._add_function", on_instance=True
    ),
    ANONYMOUS_NAME := Private("tensorflow.python.eager.context:anonymous_name"),
)


def copy_functions(graph: tf.Graph) -> None:
    """Lets the graph that is being traced call the functions of `graph`, such as its loops."""
    for function in FUNCTIONS.of(graph).values():
        ADD_FUNCTION.of(tf.compat.v1.get_default_graph())(function)


def traced_graph(op: tf.Operation, attribute: str) -> tf.Graph:
    """Like `called_graph`, which loses the shapes of the variables that a loop reads."""
    function = FUNCTIONS.of(op.graph).get(op.get_attr(attribute).name)
    if "While" in op.type and function and len(function.graph.inputs) == len(op.inputs):
        return function.graph
    return internals.called_graph(op, attribute)  # A gradient may have extended the traced graph.


FOR_A_WORKER = (
    EAGER_CONTEXT := Private("tensorflow.python.eager.context:context"),
    DEVICE_NAME := Private(f"{_CONTEXT}.device_name"),
    CREATE_VARIABLE := Private(f"{_OPS}.resource_variable_ops:ResourceVariable._init_from_args"),
    CALL_FUNCTION := Private(
        f"{_FUNCTION}.concrete_function:ConcreteFunction._call_flat",
        "self tensor_inputs captured_inputs",
    ),
    SET_DEVICE := Private("tensorflow:Operation._set_device", "self device"),
    PRINT := Private(f"{_OPS}.gen_logging_ops:print_v2"),
    READ_FILE := Private(f"{_OPS}.gen_io_ops:read_file"),
    WRITE_FILE := Private(f"{_OPS}.gen_io_ops:write_file"),
)

FOR_KERAS_ON_A_WORKER = (
    *FOR_KERAS_STEPS,
    INITIALIZE_VARIABLE := Private("keras:Variable._initialize_with_initializer"),
    APPLY_GRADIENTS := Private(
        "keras.src.optimizers.base_optimizer:BaseOptimizer.apply", "self grads trainable_variables"
    ),
    DATA_LAYER := Private("keras.src.layers.preprocessing.data_layer:DataLayer"),
    REINITIALIZE := Private("keras:Variable._initialize", "self value"),
)

FOR_WATCHING_FIT = (
    TRACE := Private("tensorflow.python.framework.func_graph:func_graph_from_py_func", "name"),
    OWNED_ITERATOR := Private("tensorflow.python.data.ops.iterator_ops:OwnedIterator"),
    OP_SEED := Private("tensorflow.python.framework.random_seed:get_seed", "op_seed"),
    DATASET_SEED := Private("tensorflow.python.data.util.random_seed:get_seed", "seed"),
    EAGER_CONTEXT,
    EAGER_SEEDS := Private(
        f"{_CONTEXT}._rng", used_by=f"{_CONTEXT}._internal_operation_seed", on_instance=True
    ),
    DATASET_FUNCTIONS := Private("tensorflow:data.Dataset._functions"),
    DATASET_CACHE := Private("tensorflow.python.data.ops.cache_op:CacheDataset"),
    IS_DETERMINISTIC := Private(
        "tensorflow:data.Dataset._deterministic",
        used_by="tensorflow.python.data.ops.map_op:_ParallelMapDataset.__init__",
        on_instance=True,
    ),
)

FOR_WATCHING_KERAS_3 = (
    NEW_FIT_ITERATOR := Private(f"{_TRAINER_MODULE}:TFEpochIterator.__init__", "self"),
    EPOCH_STEPS := Private(
        f"{_TRAINER_MODULE}:TFEpochIterator._enumerate_iterator",
        "self",
        f"{_TRAINER_MODULE}:TFEpochIterator.__iter__",
    ),
    EPOCH_DATASET := Private(
        f"{_TRAINER_MODULE}:TFEpochIterator._get_iterator",
        "self",
        f"{_TRAINER_MODULE}:TFEpochIterator._enumerate_iterator",
    ),
    GLOBAL_SEED_GENERATOR := Private("keras.src.random.seed_generator:global_seed_generator"),
)


def must_compile(call: tf.Operation) -> bool:
    """Whether the function that an op calls has `jit_compile=True`."""
    return "_XlaMustCompile" in call.node_def.attr and call.get_attr("_XlaMustCompile")
