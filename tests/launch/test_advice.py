"""Each piece of advice is given for the error that it is about, and works when it is followed."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from common.launch import advice
from tests.support import python

SCRIPTS = Path(__file__).parent / "scripts"
RERUN = advice.Rerun(["python", "-m", "common.launch"], ["train.py"])
KERAS_2 = "TF_USE_LEGACY_KERAS=1 python -m common.launch train.py"
PRELUDE = """\
import functools, types
import numpy as np
import tensorflow as tf
import keras
x = np.ones((2, 3, 1), "float32")
def dense():
    model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    model(x)
    return model
"""
# Old code that also runs on Keras 2, then the old and the new text that the advice must name.
KERAS_2_EDITS = [
    ("dense().fit_generator(((x, x) for _ in 'ab'), verbose=0)", "fit_generator", "fit"),
    ("dense().predict_generator(((x,) for _ in 'ab'), verbose=0)", "predict_generator", "predict"),
    (
        "assert tf.keras.optimizers.SGD(lr=0.5).learning_rate.numpy() == 0.5",
        "lr=",
        "learning_rate=",
    ),
    ("dense().optimizer.lr", ".lr", ".learning_rate"),
    ("tf.keras.metrics.Mean().reset_states()", "reset_states", "reset_state"),
    (
        "model = dense(); model.reset_states()",
        "model.reset_states()",
        '[layer.reset_state() for layer in model.layers if getattr(layer, "stateful", False)]',
    ),
]
EDITS = [
    *KERAS_2_EDITS,
    ("tf.keras.layers.CuDNNLSTM(2)(x)", "CuDNNLSTM", "LSTM"),
    ("from keras.layers import CuDNNGRU", "CuDNNGRU", "GRU"),
    ("dense().predict_classes(x)", "predict_classes(x)", "predict(x).argmax(-1)"),
    ("from keras.layers.core import Dense", "keras.layers.core", "keras.layers"),
    ("tf.metrics.mean_iou", "tf.metrics.mean_iou", "tf.compat.v1.metrics.mean_iou"),
    ("tf.summary.FileWriter", "tf.summary.FileWriter", "tf.compat.v1.summary.FileWriter"),
    ("dense().predict_proba(x)", "predict_proba", "predict"),
    ("dense().fit(x, x, nb_epoch=1)", "nb_epoch=", "epochs="),
    ("tf.random_uniform([1])", "tf.random_uniform", "tf.compat.v1.random_uniform"),
    ("tf.train.AdamOptimizer()", "tf.train.AdamOptimizer", "tf.compat.v1.train.AdamOptimizer"),
    (
        "dataset = tf.data.Dataset.range(1); dataset.make_one_shot_iterator()",
        "dataset.make_one_shot_iterator()",
        "tf.compat.v1.data.make_one_shot_iterator(dataset)",
    ),
]
# Code that only Keras 2 runs.
KERAS_2_ONLY = [
    "from keras.preprocessing.text import Tokenizer",
    "tf.keras.layers.experimental.preprocessing.Rescaling(2.0)",
    "tf.keras.optimizers.legacy.SGD()",
    "tf.reshape(keras.Input([2]), [-1])",
    "tf.compat.v1.layers.Dense(1)",
    "tf.compat.v1.nn.rnn_cell.GRUCell(1)",
    "dense().save_weights('weights')",
    "dense().save('model')",
]
# A use of each part of tf.contrib that has a replacement.
CONTRIB_USES = {
    "data.Dataset": ".range(1)",
    "data": ".AUTOTUNE",
    "distribute": ".MirroredStrategy",
    "eager.Variable": "(1.0)",
    "eager.defun": "(abs)",
    "eager.Checkpoint": "()",
    "eager.Iterator": "([])",
    "layers.flatten": "(tf.constant(x))",
    "layers.fully_connected": "(tf.constant(x), 2)",
    "layers.l2_regularizer": "(0.1)(tf.constant(x))",
    "layers.xavier_initializer_conv2d": "()([2, 2])",
    "layers.xavier_initializer": "()([2, 2])",
    "rnn.static_bidirectional_rnn": "",
    "rnn.static_rnn": "(tf.compat.v1.nn.rnn_cell.GRUCell(1), [tf.ones([1, 1])], dtype='float32')",
    "rnn": ".BasicLSTMCell(2)",
    "training.HParams": "(units=1).units",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs code as a file. Returns the advice for its error, or None if it succeeds."""
    monkeypatch.chdir(tmp_path)

    def run(code):
        path = tmp_path / f"train{len(list(tmp_path.iterdir()))}.py"
        path.write_text(PRELUDE + code)
        try:
            exec(compile(path.read_text(), str(path), "exec"), {})
        except Exception as error:
            return advice.advise(error.with_traceback(error.__traceback__.tb_next), RERUN)

    return run


@pytest.mark.parametrize(("code", "old", "new"), EDITS)
def test_a_replacement_works(run, code, old, new):
    assert f"`{old}` with `{new}`" in run(code)
    assert run(code.replace(old, new)) is None


def test_other_edits_work(run):
    assert "Delete that line" in run("tf.enable_eager_execution()")
    assert "Input(batch_shape=" in run("keras.layers.Embedding(2, 2, batch_input_shape=[2, 3])")
    assert "keras.utils.to_categorical" in run("from keras.utils import np_utils")
    assert "mnist.load_data" in run("from tensorflow.examples.tutorials.mnist import input_data")
    assert "`.weights.h5`" in run("dense().save_weights('weights')")
    assert "`.keras`" in run("dense().save('model')")
    followed = """
keras.Sequential([tf.keras.Input(batch_shape=[2, 3]), keras.layers.Embedding(2, 2)])
keras.utils.to_categorical([1]), tf.keras.datasets.mnist.load_data
dense().save_weights("a.weights.h5"), dense().save("a.keras")
"""
    assert run(followed) is None


@pytest.mark.parametrize("code", KERAS_2_ONLY)
def test_keras_2_is_advised(run, code):
    assert KERAS_2 in run(code)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("tf.Session()", advice.V1_IMPORT),
        ("tf.placeholder(tf.float32)", advice.V1_IMPORT),
        ("tf.compat.v1.placeholder(tf.float32)", advice.V1_IMPORT),
        ("tf.train.Saver\ntf.Session()", advice.V1_IMPORT),
        ("tf.placeholder\ntf.layers.dense", KERAS_2),
        ("keras.backend.set_session(tf.Session())", "Delete `set_session`"),
        ("config = tf.ConfigProto()\nset_session(config)", "Delete `set_session`"),
        ("tf.estimator.RunConfig()", "--tf_version=2.15 train.py"),
        ("tf.compat.v1.estimator", "--tf_version=2.15 train.py"),
        ("from tensorflow import estimator", "--tf_version=2.15 train.py"),
        ("tf.contrib.learn.DNNClassifier", "--tf_version=2.15 train.py"),
        ("from tensorflow.contrib import rnn", "tf.compat.v1.nn.rnn_cell"),
        ("import tensorflow.contrib.eager as tfe", "Remove this line"),
        ("tf.contrib.seq2seq", "no direct replacement"),
    ],
)
def test_tensorflow_1_code_is_recognised(run, code, expected):
    assert expected in run(code)


@pytest.mark.parametrize("code", ["tf.matmull", "keras.layers.Densse", "np.absent", "1 / 0"])
def test_an_ordinary_mistake_gets_no_advice(run, code):
    assert run(code) == ""


def test_each_part_of_contrib_is_recognised(run):
    assert CONTRIB_USES.keys() == advice.CONTRIB.keys()
    for part, use in CONTRIB_USES.items():
        assert f"with `{advice.CONTRIB[part]}`" in run(f"tf.contrib.{part}{use}")


@pytest.mark.slow
def test_the_keras_2_command_runs_all_that_it_is_advised_for(tmp_path):
    script = tmp_path / "train.py"
    script.write_text((SCRIPTS / "keras2_lstm.py").read_text())
    failed = python("-m", "common.launch", script)
    assert failed.returncode == 1 and "Traceback" in failed.stderr
    (command,) = re.findall(r"^  (TF_USE_LEGACY_KERAS=1 .*)", failed.stderr, re.MULTILINE)

    lines = [*(code for code, *_ in KERAS_2_EDITS), *KERAS_2_ONLY]
    lines += [advice.CONTRIB[part] + use for part, use in CONTRIB_USES.items()]
    script.write_text(script.read_text() + PRELUDE + f"import os; os.chdir({str(tmp_path)!r})\n")
    script.write_text(script.read_text() + "\n".join(lines))
    done = subprocess.run(command, shell=True, capture_output=True, text=True, env=os.environ)
    assert done.returncode == 0 and "'loss'" in done.stdout, done.stderr


@pytest.mark.slow
def test_the_import_line_makes_a_tensorflow_1_tutorial_run(tmp_path):
    (tmp_path / "train.py").write_text(f"""{advice.V1_IMPORT}
x, weight = tf.placeholder(tf.float32), tf.Variable(2.0)
train = tf.train.GradientDescentOptimizer(0.5).minimize(weight * x)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    session.run(train, {{x: 1}})
    print(session.run(weight))
""")
    done = python("-m", "common.launch", tmp_path / "train.py")
    assert done.stdout == "1.5\n", done.stderr


def test_the_advised_deletions_work(run):
    session = "keras.backend.set_session(tf.Session(config=tf.ConfigProto()))\n"
    assert "Delete `set_session`" in run(session + "dense()")
    assert run("dense()") is None
    assert "use `tf` in place of" in run("import tensorflow.contrib.eager as tfe\ntfe.Variable(1)")
    assert run("tf.Variable(1)") is None


@pytest.mark.estimator
def test_the_advice_for_contrib_learn_works(tmp_path):
    code = """import tensorflow as tf
model = tf.contrib.learn.DNNClassifier(
    hidden_units=[2], feature_columns=[tf.feature_column.numeric_column("x")]
)
print(model.train(lambda: ({"x": [[1.0]]}, [1]), steps=2).get_variable_value("global_step"))
"""
    script = tmp_path / "train.py"
    script.write_text(code)
    advised = python("-m", "common.launch", script).stderr
    assert "Replace `tf.contrib.learn` with `tf.estimator`" in advised
    script.write_text(code.replace("tf.contrib.learn", "tf.estimator"))
    (command,) = re.findall(r"^  (.* --tf_version=2.15 .*)", advised, re.MULTILINE)
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert done.stdout == "2\n", done.stderr
