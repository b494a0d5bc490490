"""Scripts for TensorFlow 1, Keras 2, Estimators and other backends run unedited."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.support import ROOT, python, read_until

slow = pytest.mark.slow
SCRIPTS = Path(__file__).parent / "scripts"
LAUNCH = ("-m", "common.launch")
PIPELINE_RESULT = "2.125 {'step': np.int64(2)}\n"


@pytest.fixture
def launch(tmp_path):
    def run(script, *flags, **options):
        if "\n" in script:
            (tmp_path / "train.py").write_text(script)
        path = tmp_path / "train.py" if "\n" in script else SCRIPTS / script
        return python(*LAUNCH, *flags, path, cwd=tmp_path, **options)

    return run


def test_a_session_script_uses_the_towers_that_it_names(launch):
    done = launch("session_pipeline.py", "--cpu_replicas=3")
    assert done.stdout == PIPELINE_RESULT, done.stderr
    assert "Computed on CPU:0 + CPU:1.\nWarning: CPU:2 was claimed but never used." in done.stderr


@slow
def test_a_saver_that_was_built_on_the_gpu_saves(launch, on_standin):
    done = launch("session_saver.py", "--gpus=2", env=on_standin)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Computed on GPU 0 .*\nWarning: GPU 1 .* never used", done.stderr)


@slow
@pytest.mark.parametrize("script", ["hides_gpus.py", "sets_visible_devices.py"])
def test_a_script_may_ask_for_the_cpu(launch, on_standin, script):
    done = launch(script, "--gpus=2", env=on_standin)
    assert done.stdout.endswith("CPU:0\n"), done.stderr
    assert "Computing on the CPU" in done.stderr and "Computed on the CPU." in done.stderr


@slow
def test_an_index_set_after_the_import_counts_the_claimed_gpus(launch, on_standin):
    script = "import os, tensorflow\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'\n"
    done = launch(script + (SCRIPTS / "uses_setgpu.py").read_text(), "--gpu_ids=1", env=on_standin)
    assert done.stdout.endswith("GPU:0\n"), done.stderr
    assert re.search(r"Computed on GPU 1 [^\n]*\n$", done.stderr)


@slow
def test_a_gpu_fault_is_diagnosed_below_the_traceback(launch, on_standin):
    script = "import tensorflow as tf\n"
    script += "tf.nn.conv2d(tf.ones([1, 8, 8, 2]), tf.ones([3, 3, 2, 2]), 1, 'SAME')"
    done = launch(script, env=on_standin | {"FAKE_FAULTS": "old_cudnn"})
    assert re.search("Traceback.*cuDNN 9.1.2 was loaded", done.stderr, re.DOTALL)


@slow
def test_the_closing_line_does_not_guess_what_a_child_did(launch, on_standin):
    done = launch("import os\nos.system('true')", env=on_standin)
    assert "cannot tell whether GPU 0" in done.stderr and "never used" not in done.stderr


def test_another_backend_is_respected(launch, tmp_path):
    (tmp_path / "keras.py").write_text(
        "import os, types\n"
        "chosen = os.environ['KERAS_BACKEND']\n"
        "backend = types.SimpleNamespace(backend=lambda: chosen)\n"
    )
    script = "import os, sys\nos.environ['KERAS_BACKEND'] = 'jax'\nimport keras\n"
    done = launch(script + "print(keras.backend.backend(), 'tensorflow' in sys.modules)")
    assert done.stdout == "jax False\n" and "Keras runs on jax" in done.stderr
    refused = launch(script, "--cpu_replicas=2")
    assert refused.returncode == 1 and "--cpu_replicas needs TensorFlow" in refused.stderr


@slow
def test_recipes_get_keras_3_on_tensorflow_whatever_the_environment_says():
    code = "from common import keras, tf\n"
    code += "print(keras.backend.backend(), tf.keras.Model is keras.Model)"
    done = python("-c", code, env=os.environ | {"KERAS_BACKEND": "jax", "TF_USE_LEGACY_KERAS": "1"})
    assert done.stdout == "tensorflow True\n", done.stderr


@slow
def test_scripts_compute_on_a_worker_that_cannot_see_their_files(hosts, tmp_path):
    laptop, desktop = hosts
    listen = (f"--listen={desktop.address}", "--trust_network")
    worker = desktop.python("-m", "common.worker", *listen, hiding=tmp_path)
    read_until(worker.stdout, "--remote=")
    address = f"{desktop.address}:2222"

    def run(script, *flags, **variables):
        process = laptop.python(*LAUNCH, *flags, script, cwd=tmp_path, env=os.environ | variables)
        out, err = process.communicate(timeout=300)
        assert err.splitlines()[-1].startswith(f"Computed on {address} CPU:0"), err
        assert process.returncode == 0, err
        read_until(worker.stderr, "next client")
        return out

    script = tmp_path / "train.py"
    source = (SCRIPTS / "session_pipeline.py").read_text()
    script.write_text(source.replace("saver = ", "with tf.device('/job:worker'): saver = "))
    assert run(script, f"--remote={address}") == PIPELINE_RESULT
    assert (tmp_path / "model/model.ckpt-2.index").exists()

    script.write_text((SCRIPTS / "keras2_lstm.py").read_text() + "print(model.weights[0].device)")
    assert "/job:worker" in run(script, f"--remote={address}", TF_USE_LEGACY_KERAS="1")

    source = (SCRIPTS / "tf_config_worker.py").read_text().replace("127.0.0.1:2222", address)
    source += """
strategy = tf.distribute.OneDeviceStrategy("/job:worker/task:0/device:CPU:0")
with strategy.scope():
    model = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
model.fit(tf.ones([4, 2]).numpy(), tf.ones([4]).numpy(), verbose=0)
print(model.weights[0].value.device)
"""
    script.write_text(source)
    assert run(script).count("/job:worker") == 2

    setup = "from common import devices; devices.setup()\nimport tensorflow"
    script.write_text(source.replace("import tensorflow", setup))
    process = laptop.python(script, cwd=tmp_path)
    out, err = process.communicate(timeout=300)
    assert out.count("/job:worker") == 2 and f"Computed on {address} CPU:0, under" in err, err


@slow
def test_a_silent_worker_in_tf_config_is_reported_with_the_way_to_start_it(hosts):
    process = hosts[0].python(*LAUNCH, SCRIPTS / "tf_config_worker.py")
    _, err = process.communicate(timeout=120)
    assert process.returncode == 1 and "Traceback" not in err
    assert re.search("common.worker|make worker", err)


@slow
def test_a_script_opens_no_port_unless_the_network_is_trusted(hosts, tmp_path):
    (tmp_path / "train.py").write_text("""
import tensorflow as tf
for start in (tf.distribute.MultiWorkerMirroredStrategy, tf.distribute.Server.create_local_server):
    try:
        start()
    except Exception as error:
        print("--trust_network" in str(error))
""")
    config = {"cluster": {"worker": ["localhost:2222"]}, "task": {"type": "worker", "index": 0}}
    environ = os.environ | {"TF_CONFIG": json.dumps(config)}
    out, err = hosts[0].python(*LAUNCH, tmp_path / "train.py", env=environ).communicate(timeout=120)
    assert out == "True\nTrue\n", err


def test_an_unknown_tensorflow_version_is_refused(launch):
    done = launch("own_estimator.py", "--tf_version=1.15")
    assert done.returncode == 1 and "--tf_version=2.15" in done.stderr


@pytest.mark.estimator
def test_an_estimator_gets_the_devices_and_threads_and_keeps_its_batch_size(launch):
    script = (SCRIPTS / "own_estimator.py").read_text() + (
        "print(model.get_variable_value('global_step'))\n"
        "print(model.get_variable_value('linear/linear_model/x/weights').item())\n"
        "print(model.config.session_config.inter_op_parallelism_threads)\n"
    )
    script = script.replace("DNNLinearCombinedClassifier", "LinearClassifier")
    script = re.sub(r"linear_feature_columns=.*\[4\]", "columns", script)
    one = launch(script, "--tf_version=2.15", "--inter=3")
    two = launch(script, "--tf_version=2.15", "--inter=3", "--cpu_replicas=2")
    assert one.stdout.split()[1::2] == ["80", "3"], one.stderr
    assert two.stderr.endswith("Computed on CPU:0 + CPU:1.\n"), two.stderr
    numbers = [list(map(float, done.stdout.split())) for done in (one, two)]
    assert numbers[1] == pytest.approx(numbers[0], rel=1e-4)


def troubleshooting_code(heading):
    section = (ROOT / "docs/troubleshooting.md").read_text().partition(heading)[2]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


@pytest.mark.estimator
def test_the_troubleshooting_run_config_works(launch):
    code = troubleshooting_code("## An Estimator leaves the GPU idle")
    done = launch(code, "--tf_version=2.15")
    assert done.returncode == 0 and "accuracy" in done.stdout, done.stderr


@slow
def test_the_troubleshooting_distributed_dataset_works(launch):
    done = launch(troubleshooting_code("## MultiDeviceIterator"), "--cpu_replicas=2")
    assert done.stdout.split() == ["12.0", "44.0"], done.stderr
    assert done.stderr.endswith("Computed on CPU:0 + CPU:1.\n")
