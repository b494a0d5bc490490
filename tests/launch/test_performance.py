"""The launcher's performance report, its trace, and its advice when memory runs out."""

import re

import pytest

from common.launch.fits import report
from tests.support import python

HEAD = """
import time, keras, numpy as np, tensorflow as tf
model = keras.Sequential([keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)], name="net")
class Batches(keras.utils.PyDataset):
    def __len__(self): return 10
"""
SLOW_INPUT = """
    def __getitem__(self, index): return time.sleep(0.2) or np.ones((4, 3, 2)), np.ones(4)
model.compile("sgd", "mse")
model.fit(Batches(), verbose=0)
"""
IN_GROUPS = SLOW_INPUT.replace('"mse"', '"mse", steps_per_execution=5')
NEW_SHAPES = """
    def __len__(self): return 40
    def __getitem__(self, index): return np.ones((4, 1 + index, 2)), np.ones(4)
model.compile("adam", "mse", jit_compile=True)
model.fit(Batches(), verbose=0)
"""
HEALTHY = """
model = keras.Sequential([keras.layers.Dense(size) for size in (1024, 1024, 1)], name="net")
model.compile("sgd", "mse")
rows = tf.data.Dataset.from_tensor_slices((np.zeros((13_500, 8)), np.zeros(13_500)))
model.fit(rows.batch(512).prefetch(2), validation_data=rows.batch(512).take(2), verbose=0)
"""


def advice_in(text):
    return re.findall(r"Advice: (.*?)[.,]", text)


@pytest.mark.parametrize(
    ("source", "figure", "advice"),
    [
        (SLOW_INPUT, r"10 steps, at .* [6-9]\d% of|100% of", ["Input is the bottleneck"]),
        pytest.param(IN_GROUPS, "10 steps", ["Input is the bottleneck"], marks=pytest.mark.slow),
        pytest.param(
            NEW_SHAPES, "39 retraces", ["Retracing is the bottleneck"], marks=pytest.mark.slow
        ),
        (HEALTHY, r"27 steps, at .*\n.* compiling, with [01] retrace", []),
    ],
    ids=["input", "grouped", "shapes", "healthy"],
)
def test_the_report_names_the_bottleneck(launched, tmp_path, source, figure, advice):
    (tmp_path / "train.py").write_text(HEAD + source)
    text = launched("train.py").stderr.partition("Performance of fit (net):")[2]
    assert re.search(figure, text) and advice_in(text) == advice, text
    assert not (tmp_path / "runs").exists()


def test_measuring_keeps_a_last_step_in_which_a_replica_has_no_batch(launched, tmp_path):
    (tmp_path / "read.py").write_text("""
import types, tensorflow as tf
from common.launch.fits import waiting
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
batches = tf.data.Dataset.range(3).batch(1, drop_remainder=True)
for data in (batches, strategy.distribute_datasets_from_function(lambda context: batches)):
    timed, steps = waiting._TimedIterator(types.SimpleNamespace(input_seconds=0.0)), []
    timed.iterator = iter(data)
    while (fetched := timed.get_next_as_optional()).has_value():
        parts = strategy.experimental_local_results(fetched.get_value())
        steps.append([part.numpy().tolist() for part in parts])
    print(steps)
""")
    plain, distributed = launched("--cpu_replicas=2", "read.py").stdout.splitlines()
    assert plain == "[[[0]], [[1]], [[2]]]"
    assert distributed == "[[[0], [1]], [[2], []]]"


def timings(**changes):
    usual = {"steps": 1001, "timed_steps": 1000, "seconds": 20.0, "input_seconds": 0.2}
    usual |= {"compile_seconds": 3.0, "first_compile_seconds": 2.0, "retraces": 1}
    return report.Timings("net", 0, **usual | changes)


def gpu(utilization, gib=1):
    return {"GPU 0": report.GpuUse(gib * 2**30, 16 * 2**30, [utilization] * 3)}


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"gpus": gpu(95)}, []),
        ({"gpus": gpu(95), "input_seconds": 10}, []),  # The GPU works while the host waits.
        ({"seconds": 1.0, "input_seconds": 0.6}, []),  # Tiny steps, with batches that are ready.
        ({"input_seconds": 10, "reads_arrays": True}, []),
        ({"input_seconds": 10, "has_grouped_steps": True}, []),  # Reading overlaps with the steps.
        ({"gpus": gpu(10), "input_seconds": 10}, ["Input is the bottleneck"]),
        ({"gpus": gpu(10)}, ["The GPU is mostly idle"]),
        ({"gpus": gpu(95, gib=15)}, ["The GPU's memory is nearly full"]),
        ({"is_eager": True}, ["The model runs eagerly"]),
        (
            {"compile_seconds": 60, "first_compile_seconds": 60},
            ["Compiling took longer than training"],
        ),
    ],
)
def test_advice_is_given_only_for_a_bottleneck(changes, advice):
    assert advice_in(report.describe([timings(**changes)])) == advice


def test_many_fits_of_one_model_are_added_up_and_compiling_each_is_retracing():
    text = report.describe([timings(seconds=1.0, retraces=0, input_seconds=0)] * 100)
    assert "fits 1 to 100" in text and "100,100 steps" in text and "99 retraces" in text
    assert advice_in(text) == ["Retracing is the bottleneck"]


@pytest.mark.slow
def test_profile_records_a_trace(launched, tmp_path):
    (tmp_path / "train.py").write_text(HEAD + SLOW_INPUT.replace("0.2", "0"))
    assert "tensorboard --logdir" in launched("--profile", "train.py").stderr
    assert any(tmp_path.glob("runs/train/events/plugins/profile/*/*.xplane.pb"))


@pytest.mark.slow
def test_on_a_gpu_memory_is_reported_and_running_out_of_it_is_explained(on_standin, tmp_path):
    (tmp_path / "train.py").write_text(HEAD + SLOW_INPUT + "tf.random.normal([2**20, 2**15])")
    done = python("-m", "common.launch", "train.py", cwd=tmp_path, env=on_standin)
    assert done.returncode == 1 and "ResourceExhaustedError" in done.stderr
    assert re.search(r"asked for 128.0 GiB.*\nGPU \d .* has .*\nLower the batch", done.stderr)
    assert re.search(r"GPU \d .*: peak memory [\d.]+ of [\d.]+ GiB, utilization", done.stderr)
