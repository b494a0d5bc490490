"""`common.launch` and `devices.setup`, each in a process of its own."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support import python, read_until, standin

slow = pytest.mark.slow
FIT = """
import keras, numpy as np
model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(np.ones((4, 2)), np.ones(4), verbose=0)
class Plain(keras.Layer): pass
Plain(name="plain").get_config()
print(model.distribute_strategy.num_replicas_in_sync, flush=True)
"""


@pytest.fixture
def launch(tmp_path):
    def command(source, *flags):
        (tmp_path / "train.py").write_text(source)
        return ("-m", "common.launch", *flags, tmp_path / "train.py")

    return command


def test_a_script_keeps_its_own_absl_flags_and_signal_handler(launch):
    source = """
import signal, sys, time
from absl import app, flags
flags.DEFINE_string("gpus", "", "")
signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))
app.run(lambda _: print(flags.FLAGS.gpus, flush=True) or time.sleep(90))
"""
    command = [sys.executable, *launch(FIT + source, "--gpus=0"), "--gpus=mine"]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as script:
        assert read_until(script.stdout, "mine") == "1\nmine\n"
        script.send_signal(signal.SIGTERM)
        _, err = script.communicate(timeout=60)
    assert script.returncode == 9 and err.endswith("Computed on CPU:0.\n")


@slow
def test_a_script_with_its_own_strategy_keeps_it_and_an_idle_device_is_named(launch):
    own = "import tensorflow as tf\n"
    own += f"with tf.distribute.MirroredStrategy(['CPU:0', 'CPU:1']).scope(): exec({FIT!r})\n"
    done = python(*launch(own, "--cpu_replicas=3"))
    assert done.stdout == "2\n", done.stderr
    assert done.stderr.splitlines()[-2:] == [
        "Computed on CPU:0 + CPU:1, under the script's own MirroredStrategy.",
        "Warning: CPU:2 was claimed but never used.",
    ]


@slow
def test_each_script_claims_a_gpu_of_its_own_and_an_idle_one_is_named(launch, tmp_path):
    if not shutil.which("cc"):
        pytest.skip("the stand-in CUDA libraries need a C compiler")
    environ = os.environ | standin.build(tmp_path)
    del environ["CUDA_VISIBLE_DEVICES"]
    source = """
import sys, tensorflow as tf
(gpu,) = tf.config.get_visible_devices("GPU")
print(tf.config.experimental.get_memory_growth(gpu), tf.config.get_soft_device_placement())
if input() == "work":
    tf.Variable(tf.ones([99, 99]))
"""
    command = [sys.executable, "-u", *launch(source)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    scripts = [subprocess.Popen(command, text=True, env=environ, **pipes) for _ in range(2)]
    assert [script.stdout.readline() for script in scripts] == ["True True\n"] * 2
    busy, idle = (s.communicate(order)[1] for s, order in zip(scripts, ("work", "no"), strict=True))
    used = re.search(r"Computed on (GPU.*)\.\n$", busy)
    unused = re.search(r"Computed on the CPU.\nWarning: (GPU.*) was claimed but never used", idle)
    assert used and unused and used[1] != unused[1], busy + idle


@slow
def test_across_hosts_a_script_is_refused_before_it_runs(launch, hosts):
    cluster = {"worker": [f"{host.address}:2222" for host in hosts]}
    config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0}})
    script = hosts[0].python(*launch("print('ran')"), env=os.environ | {"TF_CONFIG": config})
    out, err = script.communicate(timeout=120)
    assert (script.returncode, out) == (1, "")
    assert "fit does not work across hosts" in err and "--gpus=all" in err


@slow
def test_a_script_may_join_hosts_itself_but_its_fit_is_refused(launch, hosts):
    source = f"""
import tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
print(int(strategy.reduce("SUM", strategy.run(lambda: tf.constant(21.0)), axis=None)))
with strategy.scope(): exec({FIT!r})
"""
    cluster, command = (
        {"worker": [f"{host.address}:2222" for host in hosts]},
        launch(source, "--trust_network"),
    )
    scripts = []
    for index, host in enumerate(hosts):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        scripts.append(host.python(*command, env=os.environ | {"TF_CONFIG": config}))
    for out, err in [script.communicate(timeout=180) for script in scripts]:
        assert out == "42\n" and "Error: Keras's fit does not work across hosts" in err


@slow
def test_setup_in_a_notebook_may_be_called_again_but_not_changed(tmp_path):
    import nbformat
    from jupyter_client import KernelManager
    from nbclient import NotebookClient

    cells = [
        "import tensorflow\nfrom common import devices\nfirst = devices.setup(cpu_replicas=2)",
        FIT,
        "print(devices.setup(cpu_replicas=2) is first)",
        FIT,
        "devices.setup(cpu_replicas=3)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    kernel = KernelManager(transport="ipc", ip=f"{tmp_path}/k")
    try:
        NotebookClient(notebook, km=kernel, allow_errors=True, timeout=180).execute()
    finally:
        kernel.shutdown_kernel(now=True)
    printed = [
        "".join(output.text for output in cell.outputs if output.get("name") == "stdout")
        for cell in notebook.cells
    ]
    assert printed[1:4] == ["1\n", "True\n", "1\n"]
    refusal = notebook.cells[-1].outputs[-1]
    assert refusal.ename == "UserError" and "Restart the kernel" in refusal.evalue


@slow
def test_setup_in_a_script_may_be_called_again(tmp_path):
    line = "from common import devices; devices.setup(cpu_replicas=2)\n"
    (tmp_path / "train.py").write_text(2 * (line + FIT))
    done = python(tmp_path / "train.py")
    assert done.stderr.count("trained on CPU:0 + CPU:1 (checked") == 2, done.stderr
    assert done.stderr.count("Computing on") == done.stderr.count("Computed on CPU:0 + CPU:1.") == 1
