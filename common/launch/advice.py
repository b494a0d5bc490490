"""Adds the fix to a traceback about a lack of memory, or a name that TensorFlow has removed."""

import linecache
import pkgutil
import re
import shlex
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType

from common.base import command, console
from common.hardware.gpus.diagnosis import diagnose
from common.launch import imports
from common.launch.claim import ignoring_children

V1_IMPORT = "import tensorflow.compat.v1 as tf; tf.disable_v2_behavior()"

# What replaces each part of tf.contrib. The first prefix that fits applies.
CONTRIB = {
    "data.Dataset": "tf.compat.v1.data.Dataset",
    "data": "tf.compat.v1.data.experimental",
    "distribute": "tf.compat.v1.distribute",
    "eager.Variable": "tf.Variable",
    "eager.defun": "tf.function",
    "eager.Checkpoint": "tf.train.Checkpoint",
    "eager.Iterator": "iter",
    "layers.flatten": "tf.compat.v1.layers.flatten",
    "layers.fully_connected": "functools.partial(tf.compat.v1.layers.dense, activation=tf.nn.relu)",
    "layers.l2_regularizer": "(lambda scale: tf.keras.regularizers.L2(scale / 2))",
    "layers.xavier_initializer_conv2d": "tf.compat.v1.glorot_uniform_initializer",
    "layers.xavier_initializer": "tf.compat.v1.glorot_uniform_initializer",
    "rnn.static_bidirectional_rnn": "tf.compat.v1.nn.static_bidirectional_rnn",
    "rnn.static_rnn": "tf.compat.v1.nn.static_rnn",
    "rnn": "tf.compat.v1.nn.rnn_cell",
    "training.HParams": "types.SimpleNamespace",
}

# Each key is a pattern in an error message, and its value is the edit that fixes the error.
_EDITS = {
    r"attribute 'enable_eager_execution'": "Delete that line. Eager execution is now the default.",
    r"'CuDNN(LSTM|GRU)'": r"Replace `CuDNN\1` with `\1`, which uses cuDNN on a GPU by itself.",
    r"attribute 'predict_classes'": (
        "Replace `predict_classes(x)` with `predict(x).argmax(-1)`. For one sigmoid output, use "
        "`predict(x) > 0.5`."
    ),
    r"attribute 'predict_proba'": "Replace `predict_proba` with `predict`.",
    r"argument 'nb_epoch'": "Replace `nb_epoch=` with `epochs=`.",
    r"\bnp_utils'": "Replace `np_utils.to_categorical` with `keras.utils.to_categorical`.",
    r"attribute '(make_one_shot_iterator|make_initializable_iterator)'": (
        r"Replace `dataset.\1()` with `tf.compat.v1.data.\1(dataset)`."
    ),
    r"No module named '[\w.]*keras\.layers\.(?!experimental)(\w+)'": (
        r"Replace `keras.layers.\1` with `keras.layers`."
    ),
    r"No module named '(jax|torch)'": r"Install it with `python -m pip install \1`.",
    r"No module named 'tensorflow\.examples": (
        "The tutorials' `input_data` was removed. Load the arrays with "
        "`tf.keras.datasets.mnist.load_data()`, and slice them into batches."
    ),
}
# The same, for code that also runs unedited on Keras 2.
_KERAS_2_EDITS = {
    r"attribute '(fit|evaluate|predict)_generator'": r"Replace `\1_generator` with `\1`.",
    r"not recognized: \{.*'lr'": "Replace `lr=` with `learning_rate=`.",
    r"object has no attribute 'lr'": "Replace `.lr` with `.learning_rate`.",
    r"Unrecognized keyword.*'batch_input_shape'": (
        "Remove `batch_input_shape=SHAPE`, and put `tf.keras.Input(batch_shape=SHAPE)` before that "
        "layer."
    ),
    r"must end in `\.weights\.h5`": "End the file's name with `.weights.h5`.",
    r"Invalid filepath extension|must end in `\.keras`": "End the file's name with `.keras`.",
    r"Unrecognized keyword arguments passed to|KerasTensor cannot be used as input": "",
    r"(not available with|no longer supported in|not supported in) Keras 3": "",
}
# Errors name a module by its internal path.
_PUBLIC_NAMES = {
    r"^(tensorflow\.|tf_)?keras(\.api)?(\._v2|\._tf_keras)?(\.keras)?\.": "keras.",
    r"^tensorflow_estimator\..*\.estimator\.": "tf.estimator.",
    r"^tensorboard\..*summary\.": "tf.summary.",
    r"^tensorflow(\._api\.v2)?(\.compat\.v2)?\.": "tf.",
}
_GRAPH_CODE = re.compile(r"^[^#\n]*(Session|\.placeholder)\b", re.MULTILINE)
_V1_LAYERS = re.compile(r"^[^#\n]*(\btf\.layers|rnn_cell|keras)\b", re.MULTILINE)
_SESSION_SETUP = re.compile(r"\.(ConfigProto|GPUOptions|Session|set_session|tensorflow_backend)$")
_NEEDS_GRAPH_MODE = re.compile(
    r"not (compatible with|supported when) eager execution|The Session graph is empty"
    r"|should be a function when eager execution is enabled|no longer supported when eager"
)


def follow_tracebacks(launcher: Sequence[str], script: Sequence[str]) -> None:
    """`launcher` and `script` are the words of the command, before and after any new flag."""
    report, rerun = sys.excepthook, Rerun([command.python(), *launcher], list(script))

    def report_and_advise(
        kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        report(kind, error, frames)
        with imports.our_package(), ignoring_children():
            if text := _for_memory(error) or advise(error, rerun) or diagnose(error):
                console.say(f"\n{text}")

    sys.excepthook = report_and_advise


def _for_memory(error: BaseException) -> str:
    errors = getattr(sys.modules.get("tensorflow"), "errors", None)
    if not (errors and isinstance(error, errors.ResourceExhaustedError)):
        return ""
    from common.hardware import memory

    return memory.explain(error)


@dataclass(frozen=True)
class Rerun:
    """The commands that run the same script in another way."""

    launcher: list[str]
    script: list[str]

    def on_keras_2(self) -> str:
        lines = [f"TF_USE_LEGACY_KERAS=1 {shlex.join([*self.launcher, *self.script])}"]
        if not imports.installed_version("tf_keras"):
            lines.insert(0, imports.install_keras_2_command())
        return "".join(f"\n  {line}" for line in lines)

    def on_tensorflow_2_15(self) -> str:
        launcher = self.launcher  # It is only `python` if the script calls `devices.setup`.
        words = launcher if launcher[1:] else [*launcher, "-m", "common.launch"]
        return "\n  " + shlex.join([*words, "--tf_version=2.15", *self.script])


def advise(error: BaseException, rerun: Rerun) -> str:
    """The edit or the command that fixes `error`, or an empty string."""
    if not isinstance(error, AttributeError | ImportError | RuntimeError | TypeError | ValueError):
        return ""
    message = str(error)
    line, source = _failing_code(error)
    missing = _missing_name(message, line)
    if missing.startswith("tf.") and "contrib" in missing:
        return _for_contrib(line, rerun)
    if re.fullmatch(r"tf\.(.*\.)?estimator|tensorflow_estimator", missing):
        return (
            f"tf.estimator was removed in TensorFlow 2.16. Run on 2.15:{rerun.on_tensorflow_2_15()}"
        )
    if "set_session" in source and _SESSION_SETUP.search(missing):
        return (
            "Keras no longer uses a session. Delete `set_session`, and the `ConfigProto` and "
            "`Session` that it is given. The launcher chooses the GPU and sets memory growth."
        )
    for pattern, edit in _EDITS.items():
        if match := re.search(pattern, message):
            return match.expand(edit)
    for pattern, edit in (_KERAS_2_EDITS | _for_reset_states(error)).items():
        if match := re.search(pattern, message):
            return _keras_2_or(match.expand(edit), rerun)
    is_in_v1 = missing.startswith("tf.") and _exists(f"tensorflow:compat.v1{missing[2:]}")
    if _NEEDS_GRAPH_MODE.search(message) or (is_in_v1 and _GRAPH_CODE.search(source)):
        text = (
            "This is TensorFlow 1 code, which needs graph mode. Replace the script's import of "
            f"TensorFlow with this line:\n  {V1_IMPORT}"
        )
        if _V1_LAYERS.search(source) and not _is_on_keras_2():
            text += f"\nIts layers need Keras 2, so then run:{rerun.on_keras_2()}"
        return text
    if is_in_v1:
        return f"This is a TensorFlow 1 name. Replace `{missing}` with `tf.compat.v1{missing[2:]}`."
    if missing.startswith("keras.") and _may_be_in_keras_2(missing):
        return _keras_2_or("", rerun)
    return ""


def _is_on_keras_2() -> bool:
    return getattr(sys.modules.get("keras"), "__version__", "").startswith("2.")


def _keras_2_or(edit: str, rerun: Rerun) -> str:
    if _is_on_keras_2():
        return edit
    run = f"This looks like Keras 2 code. To run it unedited on Keras 2:{rerun.on_keras_2()}"
    return f"{run}\nOr edit it for Keras 3. {edit}" if edit else run


def _for_reset_states(error: BaseException) -> dict[str, str]:
    """Metrics and layers have a renamed method, but models have none."""
    edit = "Replace `reset_states` with `reset_state`."
    if not hasattr(getattr(error, "obj", None), "reset_state"):
        edit = (
            "Replace `model.reset_states()` with `[layer.reset_state() for layer in model.layers "
            'if getattr(layer, "stateful", False)]`.'
        )
    return {"attribute 'reset_states'": edit}


def _for_contrib(line: str, rerun: Rerun) -> str:
    dotted = re.sub(r"\s+import\s+", ".", line)  # As in `from tensorflow.contrib import rnn`.
    used = re.search(r"contrib\.([\w.]+)", dotted)
    part = used[1] if used else ""
    removed = "tf.contrib was removed in TensorFlow 2."
    if part.startswith("learn"):
        return (
            f"{removed} Replace `tf.contrib.learn` with `tf.estimator`, and run on TensorFlow "
            f"2.15:{rerun.on_tensorflow_2_15()}"
        )
    if part == "eager":
        return f"{removed} Remove this line, and use `tf` in place of `tf.contrib.eager`."
    for old, new in CONTRIB.items():
        if f"{part}.".startswith(f"{old}."):
            text = f"{removed} Replace `tf.contrib.{old}` with `{new}`."
            if module := re.match(r"functools|types", new):
                text += f" Add `import {module[0]}`."
            if re.search(r"v1\.layers|rnn_cell", new) and not _is_on_keras_2():
                text += f" That needs Keras 2, so then run:{rerun.on_keras_2()}"
            return text
    return (
        f"{removed} This part has no direct replacement, so it must be rewritten. Most layers and "
        "losses have an equivalent in tf.keras."
    )


def _missing_name(message: str, line: str) -> str:
    """The name that an error reports as missing, such as `tf.train.Saver` or `keras.engine`."""
    if match := re.search(r"module '([\w.]+)' has no attribute '(\w+)'", message):
        name = f"{match[1]}.{match[2]}"
    elif match := re.search(r"cannot import name '(\w+)' from '([\w.]+)'", message):
        name = f"{match[2]}.{match[1]}"
    elif match := re.search(r"No module named '([\w.]+)'", message):
        name = match[1]
    else:
        return ""
    for internal, public in _PUBLIC_NAMES.items():
        name = re.sub(internal, public, name)
    alias = name.replace("keras.", "tf.", 1)  # `tf.losses` and `tf.metrics` are now Keras's.
    return alias if alias in line else name


def _failing_code(error: BaseException) -> tuple[str, str]:
    """The user's line that failed, and the text of all of the user's files in the traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not re.search(r"^<|-packages/", frame.filename)]
    files = {frame.filename for frame in own}
    source = "".join(line for name in files for line in linecache.getlines(name))
    return (own[-1].line or "") if own else "", source


def _exists(path: str) -> bool:
    """Whether the name exists, if only as a placeholder that needs Keras 2."""
    try:
        pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    return True


def _may_be_in_keras_2(name: str) -> bool:
    return not imports.installed_version("tf_keras") or _exists(f"tf_{name}")
