"""Most tests run a recipe inside this process, on three logical CPUs, to spare its start-up."""

import functools
import importlib.util
import io
import json
import os
import runpy
import shutil
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import ROOT, TINY, standin
from tools.network import NoNamespaces, two_hosts

# No test may depend on the machine's scheduler, GPUs or data, or reach the network.
for name in list(os.environ):
    if name.startswith(("SLURM_", "SGE_", "PBS_", "LSB_", "KUBERNETES_", "RECIPES_", "TF_CONFIG")):
        del os.environ[name]
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["RECIPES_CACHE_DIR"] = ""
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["PYTHONPATH"] = str(ROOT)
os.environ["PYTHONFAULTHANDLER"] = "1"  # A child that crashes says where.
# A background job ignores Ctrl-C, and nohup ignores a hangup. Children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

from common.base.backend import tf  # noqa: E402
from common.devices import DeviceSettings  # noqa: E402
from common.hardware import local  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
local.configure(DeviceSettings())
local.take_devices(DeviceSettings(cpu_replicas=3))
tf.config.list_logical_devices()


@pytest.fixture(autouse=True)
def private_folders(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("tfds")))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
    monkeypatch.setenv("RECIPES_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))


@pytest.fixture(autouse=True)
def private_collective_groups(monkeypatch):
    """A process normally has one strategy. Those of one test must not meet an earlier one's."""
    real = tf.distribute.MirroredStrategy.__init__

    def init(strategy, devices):
        tf.distribute.MirroredStrategy._collective_key_base += 1000
        real(strategy, devices)

    monkeypatch.setattr(tf.distribute.MirroredStrategy, "__init__", init)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def logical_cpus(settings):
    return {f"CPU:{i}": f"CPU:{i}" for i in range(settings.cpu_replicas or 1)}


@pytest.fixture(scope="session")
def recipe():
    """Runs `python -m recipes.NAME` here. XLA is off unless a flag says --xla."""

    def run(name, *flags, stdin="", status=0):
        out, err, code = io.StringIO(), io.StringIO(), 0
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(local, "take_devices", logical_cpus)
            patch.setattr(local, "configure", lambda settings: None)
            patch.delitem(sys.modules, f"recipes.{name}", raising=False)
            patch.setattr(sys, "argv", [name, "--noxla", *map(str, flags)])
            for stream, value in (("stdin", io.StringIO(stdin)), ("stdout", out), ("stderr", err)):
                patch.setattr(sys, stream, value)
            try:
                runpy.run_module(f"recipes.{name}", run_name="__main__", alter_sys=True)
            except SystemExit as stop:
                code = stop.code
        assert code == status, err.getvalue()
        return Outcome(code, out.getvalue(), err.getvalue())

    return run


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("REAL_DATA", ROOT.parent / "shared/data"))
    if not (folder / "census/adult.data").exists():
        pytest.skip(f"the real data sets are not in {folder}; set REAL_DATA to their folder")
    return folder


@pytest.fixture
def hosts():
    try:
        with two_hosts() as pair:
            yield pair
    except NoNamespaces as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="session")
def reference(recipe, tmp_path_factory):
    """The folder of a recipe's tiny run of 20 steps on one device. Copy it before changing it."""

    @functools.cache
    def train(name):
        folder = tmp_path_factory.mktemp(name)
        recipe(name, *TINY[name], "--train_steps=20", f"--model_dir={folder}")
        return folder

    return train


@pytest.fixture(scope="session")
def standin_variables(tmp_path_factory):
    if not (tf.test.is_built_with_cuda() and shutil.which("cc")):
        pytest.skip("the stand-in for CUDA needs a CUDA build of TensorFlow and a C compiler")
    if importlib.util.find_spec("nvidia.cudnn"):
        pytest.skip("TensorFlow would load the real CUDA libraries; run `make verify-gpu`")
    return standin.build(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def on_standin(standin_variables, private_folders):
    """The environment of a process that finds two idle stand-in GPUs."""
    environ = os.environ | standin_variables
    del environ["CUDA_VISIBLE_DEVICES"]
    return environ
