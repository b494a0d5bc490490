"""`python -m common.launch --resume`: an interrupted script ends as an unbroken one does."""

import json
import shutil
from pathlib import Path

import filelock
import pytest

from common.launch import command_line
from common.launch.fits import identity
from tests.support import contents, python, results

slow = pytest.mark.slow
TWO_PHASES = Path(__file__).parent / "scripts/two_phases.py"
SMALL = """
import os, signal, keras, numpy as np
import helper
env = os.environ.get
x = np.arange(24.0).reshape(12, 2) / 24 + float(env("SHIFT", 0))
model = keras.Sequential([keras.layers.Dense(2, env("ACTIVATION")), keras.layers.Dense(1)])
rate = keras.optimizers.schedules.CosineDecay(0.01, int(env("DECAY", 6)))
model.compile(keras.optimizers.SGD(rate), "mse", metrics=["mae"])
print(model.fit(x, x[:, 0], batch_size=3, epochs=2, validation_split=0.25, verbose=0).history)
"""


@pytest.fixture
def small(tmp_path):
    (tmp_path / "helper.py").write_text("")
    (tmp_path / "train.py").write_text(SMALL)
    return "train.py"


def warnings_in(done):
    return [line for line in done.stderr.splitlines() if line.startswith("Warning:")]


@pytest.mark.parametrize(
    ("kind", "step", "doubt"),
    [
        ("arrays", 13, ""),
        pytest.param("pipeline", 15, "", marks=slow),
        pytest.param("filtered-grouped-short", 8, "", marks=slow),
        pytest.param("endless-long-short", 12, "", marks=slow),
        pytest.param("sequence", 13, "", marks=slow),
        pytest.param("workers-short", 7, "", marks=slow),
        pytest.param("augmented-short", 12, "random ops", marks=slow),
    ],
)
def test_a_resumed_script_equals_an_unbroken_one(launched, tmp_path, kind, step, doubt):
    command = ("--resume", TWO_PHASES, kind)
    unbroken = launched(*command, cwd=tmp_path / "unbroken")
    stopped = launched(*command, STOP=f"2,{step},SIGTERM", status=143).stderr
    assert "To resume:" in stopped and "-m common.launch --gpus=0 --resume" in stopped
    resumed = launched(*command)
    assert ("fit 1 from step 10: it had finished" in resumed.stderr) == ("short" not in kind)
    assert resumed.stdout == unbroken.stdout
    assert results(tmp_path / "runs/two_phases") == results(tmp_path / "unbroken/runs/two_phases")
    *about_data, about_callback = warnings_in(resumed)
    assert "custom callback (Stop)" in about_callback
    assert [doubt in line for line in about_data] == [True] * bool(doubt)


@slow
def test_a_run_on_two_devices_resumes_on_two_and_on_one(launched, tmp_path):
    command = ("--resume", "--checkpoint_secs=0", TWO_PHASES, "arrays-short")
    unbroken = launched("--cpu_replicas=2", *command, cwd=tmp_path / "unbroken")
    assert "Computed on CPU:0 + CPU:1" in unbroken.stderr
    launched("--cpu_replicas=2", *command, STOP="2,3,SIGKILL", status=-9)
    shutil.copytree(tmp_path / "runs", tmp_path / "one/runs")
    launched("--cpu_replicas=2", *command)
    launched(*command, cwd=tmp_path / "one")
    two, one, whole = (results(tmp_path / n / "runs/two_phases") for n in ("", "one", "unbroken"))
    assert two["validation"] == pytest.approx(whole["validation"], rel=1e-3)
    assert one["validation"] == pytest.approx(whole["validation"], rel=1e-2)


@slow
def test_a_script_without_seeds_gets_the_same_data_and_a_generator_gets_a_warning(launched):
    command = ("--resume", TWO_PHASES, "generator-unseeded-short")
    stopped = launched(*command, STOP="2,7,SIGUSR2", status=140)
    assert "generator cannot be saved" in warnings_in(stopped)[0]
    finished = launched(*command, STOP="2,9,SIGUSR1")
    assert "from step 7" in finished.stderr and "and continuing" in finished.stderr
    assert launched(*command).stdout == finished.stdout


@slow
def test_the_variables_and_optimizers_of_a_custom_step_are_saved(launched, tmp_path):
    (tmp_path / "gan.py").write_text("""
import keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
optimizer, count = keras.optimizers.Adam(0.1), tf.Variable(0.0)
class Noisy(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)
    def train_step(self, x):
        with tf.GradientTape() as tape:
            noise = keras.random.normal([2]) * count.assign_add(1.0)
            loss = tf.reduce_mean(self.dense(x + noise) ** 2)
        optimizer.apply(tape.gradient(loss, self.dense.weights), self.dense.weights)
        return {"loss": loss}
model = Noisy()
model.compile()
print(model.fit(np.eye(2, dtype="f4"), batch_size=1, epochs=2, verbose=0).history, count.numpy())
""")
    unbroken = launched("--resume", "--model_dir=unbroken", "gan.py")
    for _ in range(2):
        assert not launched("--resume", "--max_minutes=1e-9", "gan.py").stdout
        assert not results(tmp_path / "runs/gan")["finished"]
    resumed = launched("--resume", "gan.py")
    assert "from step 2" in resumed.stderr and not warnings_in(resumed)
    assert resumed.stdout == unbroken.stdout


def test_whatever_has_changed_is_refused_and_clean_starts_over(launched, small, tmp_path):
    first, run = launched("--resume", small), tmp_path / "runs/train"
    assert not warnings_in(first)
    history, scores = json.loads(first.stdout.replace("'", '"')), results(run)
    assert scores["train"] == {name: history[name][-1] for name in ("loss", "mae")}
    assert scores["validation"] == {name: history[f"val_{name}"][-1] for name in ("loss", "mae")}
    assert (scores["step"], scores["finished"]) == (6, True)
    saved = contents(run)

    def refusal(*words, **variables):
        error = launched(*words, status=1, **variables).stderr
        assert "--clean" in error and "Traceback" not in error
        assert contents(run) == saved
        return error

    assert "arguments have changed" in refusal("--resume", small, "--rate=2")
    assert "lacks --resume" in refusal(f"--model_dir={run}", small)
    assert "activation in layer 1" in refusal("--resume", small, ACTIVATION="relu")
    assert "in fit 1, the data has changed" in refusal("--resume", small, SHIFT="0.1")
    assert "decay_steps in the learning rate" in refusal("--resume", small, DECAY="9")
    (tmp_path / "helper.py").write_text("RATE = 2")
    assert "helper.py" in refusal("--resume", small)
    (tmp_path / small).write_text("import sys; sys.exit(0)")
    assert "script has changed" in refusal("--resume", small)
    again = launched("--resume", "--clean", small, "--clean")
    assert "no checkpoints" in warnings_in(again)[0] and not any(run.glob("checkpoints/*"))
    record = json.loads((run / "run.json").read_text())
    assert (record["script"], record["arguments"]) == (small, ["--clean"])
    assert record["id"] != json.loads(saved[run / "run.json"])["id"]


def test_a_setting_that_only_looks_different_is_not_a_change():
    before = {"layer 1": json.dumps({"class": "Dropout", "rate": 0}), "the loss": '"mse"'}
    now = before | {"layer 1": json.dumps({"class": "Dropout", "rate": 0.0, "added": None})}
    assert identity.change_in(now, before) == ""
    assert "the loss has changed" in identity.change_in(now | {"the loss": '"mae"'}, before)


def test_a_forked_child_that_ends_does_not_finish_the_run(launched, tmp_path):
    (tmp_path / "fork.py").write_text("""
import os, sys
if child := os.fork():
    os.waitpid(child, 0)
    sys.exit(3)
""")
    launched("--model_dir=run", "fork.py", status=3)
    assert not (tmp_path / "run/results.json").exists()


def test_a_folder_in_use_or_of_another_program_is_left_alone(launched, small, tmp_path):
    (tmp_path / "busy").mkdir()
    with filelock.FileLock(tmp_path / "busy/.lock"):
        assert "Another process" in launched("--model_dir=busy", small, status=1).stderr
    for name in ("run.json", "results.json"):
        (tmp_path / name).write_text('{"recipe": "census"}')
        assert "left alone" in launched("--model_dir=.", "--clean", small, status=1).stderr
        assert "census" in (tmp_path / name).read_text()
        (tmp_path / name).unlink()


def test_a_loop_that_cannot_be_saved_is_named_at_its_first_step(launched, tmp_path):
    (tmp_path / "loop.py").write_text("""
import sys, tensorflow as tf
weight = tf.Variable(1.0)
for step in range(2):
    with tf.GradientTape() as tape:
        loss = weight**2
    weight.assign_sub(tape.gradient(loss, weight))
    print("step", step, file=sys.stderr)
""")
    before, after = launched("--resume", "loop.py").stderr.split("step 0")
    assert "cannot save such a loop" in before and "such a loop" not in after


@slow
def test_keras_2_continues_in_the_middle_of_an_epoch_and_has_a_report(tmp_path):
    pytest.importorskip("tf_keras")
    (tmp_path / "old.py").write_text("""
import os; os.environ["TF_USE_LEGACY_KERAS"] = "1"
import keras, numpy as np
def fit(log, stop):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("adam", "mse")
    def end(batch, logs):
        if model.optimizer.iterations == stop: os.kill(os.getpid(), 15)
    callbacks = [keras.callbacks.LambdaCallback(on_batch_end=end), keras.callbacks.CSVLogger(log)]
    history = model.fit(np.eye(4), np.ones(4), 1, 3, 0, callbacks, shuffle=False)
    print(history.history, model.get_weights()[0].tolist(), repr(open(log).read()))
fit("unbroken.csv", -1)
fit("stopped.csv", 6)
""")
    command = ("-m", "common.launch", "--resume", "old.py")
    first, second = (python(*command, cwd=tmp_path) for _ in range(2))
    assert first.returncode == 143 and "state of Keras 2" in first.stderr, first.stderr
    assert second.stdout == 2 * first.stdout, second.stderr
    assert "6 steps, at" in second.stderr and "waiting for input" in second.stderr


@pytest.mark.estimator
def test_a_script_resumes_on_tensorflow_2_15(small, tmp_path):
    command = ("-m", "common.launch", "--tf_version=2.15", "--resume")
    stopped = python(*command, "--max_minutes=1e-9", small, cwd=tmp_path)
    assert "Saved step 1" in stopped.stderr, stopped.stderr
    resumed = python(*command, small, cwd=tmp_path)
    assert "from step 1" in resumed.stderr and results(tmp_path / "runs/train")["step"] == 6


@slow
def test_each_fold_gets_its_own_model_back_from_a_file_that_all_folds_share(launched, tmp_path):
    (tmp_path / "folds.py").write_text("""
import keras, numpy as np
x = np.random.normal(size=(3, 4, 2))
for fold in range(2):
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(x[fold], x[2], verbose=0, callbacks=[keras.callbacks.ModelCheckpoint("best.keras")])
    print(keras.models.load_model("best.keras").get_weights())
""")
    assert launched("--resume", "folds.py").stdout == launched("--resume", "folds.py").stdout


@slow
def test_a_script_that_loads_its_own_checkpoints_is_not_refused(launched, tmp_path):
    (tmp_path / "own.py").write_text("""
import glob, keras, numpy as np
keras.utils.set_random_seed(0)
if saved := sorted(glob.glob("*.keras")):
    model = keras.models.load_model(saved[-1])
else:
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("adam", "mse")
callbacks = [
    keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
    keras.callbacks.ModelCheckpoint("{epoch}.keras"),
]
print(model.fit(np.eye(2), np.ones(2), 2, 3, 0, callbacks, initial_epoch=len(saved)).history)
""")
    script = tmp_path / "own.py"
    unbroken = launched("--resume", script, cwd=tmp_path / "unbroken").stdout
    for _ in range(2):
        assert not launched("--resume", "--max_minutes=1e-9", script).stdout
    assert (tmp_path / "1.keras").exists() and launched("--resume", script).stdout == unbroken


@slow
def test_a_changed_data_file_is_refused_unless_the_script_has_just_written_it(launched, tmp_path):
    (tmp_path / "lines.py").write_text("""
import os, keras, tensorflow as tf
if text := os.environ.get("WRITE"):
    with open("rows.txt", "w") as file: file.write(text)
lines = tf.data.Dataset.from_tensors("rows.txt").flat_map(tf.data.TextLineDataset)
rows = lines.map(tf.strings.to_number).batch(1).batch(1)
noise = tf.data.Dataset.from_tensors(tf.random.normal([1, 1])).repeat().shuffle(2)
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(tf.data.Dataset.zip((rows, noise)), verbose=0)
""")
    launched("--resume", "lines.py", WRITE="1\n2\n")
    assert "Resuming" in launched("--resume", "lines.py", WRITE="1\n2.0\n").stderr
    (tmp_path / "rows.txt").write_text("1\n3\n")
    assert "file rows.txt has changed" in launched("--resume", "lines.py", status=1).stderr


@slow
def test_a_loop_of_quick_fits_does_not_fill_the_disk(launched, tmp_path):
    (tmp_path / "loop.py").write_text("""
import keras, numpy as np
from common.launch.fits import resume
resume.MANY_FITS, resume.QUICK_SECONDS = 2, 1000
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("adam", "mse")
print([model.fit(np.eye(2), np.ones(2), verbose=0).history for _ in range(4)])
""")
    first, again = (launched("--resume", "loop.py") for _ in range(2))
    assert len(list(tmp_path.glob("runs/loop/checkpoints/*/*"))) == 2
    assert "a quick one is not saved" in first.stderr and again.stdout == first.stdout


def test_submit_turns_resume_on_unless_told_otherwise():
    for words, resumes in ([], False), (["--submit"], True), (["--submit", "--noresume"], False):
        assert command_line.parse(["launch", *words, "a.py"], "")[0].resume == resumes
