"""The installation faults that people often report, on the stand-in for CUDA."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from common.base.backend import tf
from common.hardware.gpus import checks, claims, diagnosis
from common.hardware.gpus.checks import Outcome
from common.hardware.gpus.installation import point_xla_at_libdevice
from tests.support import ROOT, TINY, python, read_until
from tests.support.standin import hiding

slow = pytest.mark.slow


def doctor(environ, *flags):
    findings = json.loads(python("-m", "common.devices", "--json", *flags, env=environ).stdout)
    results = {check["name"]: check["result"] for check in findings["checks"]}
    return findings, results


def faults(findings):
    return {check["name"]: check["obstacle"] for check in findings["checks"] if check["obstacle"]}


@pytest.mark.parametrize(
    ("fault", "kind", "fix"),
    [
        ("driver_upgraded", "driver_mismatch", "Reboot"),
        ("suspended", "driver_suspended", "nvidia_uvm"),
    ],
)
def test_the_doctor_names_a_fault_of_the_driver(on_standin, fault, kind, fix):
    findings, _ = doctor(on_standin | {"FAKE_FAULTS": fault})
    assert (findings["obstacle"]["kind"], findings["chosen"]) == (kind, [])
    assert fix in findings["obstacle"]["fix"]


def test_the_doctor_names_an_old_cudnn_and_a_missing_libdevice(on_standin):
    findings, results = doctor(hiding(on_standin, "libdevice") | {"FAKE_FAULTS": "old_cudnn"})
    # The stand-in runs no kernel, so a check that passes on it gives a wrong value.
    assert results == {"matmul": "wrong_value", "cudnn": "failed", "xla": "failed"}
    cudnn, xla = faults(findings).values()
    assert (cudnn["kind"], xla["kind"]) == ("old_cudnn", "no_libdevice")
    assert "9.1.2" in cudnn["cause"]
    assert f"Remove {on_standin['LD_LIBRARY_PATH']} from LD_LIBRARY_PATH" in cudnn["fix"]
    assert "nvidia-cuda-nvcc-cu12" in xla["fix"]


@slow
def test_the_doctor_quotes_an_unknown_fault_and_names_a_missing_ptxas(on_standin):
    findings, _ = doctor(hiding(on_standin, "ptxas") | {"FAKE_FAULTS": "cudnn_fails"})
    cudnn, xla = faults(findings).values()
    assert (cudnn["kind"], xla["kind"]) == ("check_failed", "no_ptxas")
    assert "Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR" in cudnn["cause"]


@slow
def test_the_doctor_quotes_the_log_when_cuda_does_not_start(on_standin):
    findings, _ = doctor(on_standin | {"FAKE_FAULTS": "no_start"})
    assert findings["obstacle"]["kind"] == "cuda_failed"
    assert "failed call to cuInit" in findings["obstacle"]["cause"]


@slow
def test_xla_is_pointed_at_a_libdevice_that_it_would_not_find(on_standin, tmp_path):
    """pip has put it in another folder than TensorFlow, as `pip install --user` does."""
    installed = Path(importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations[0])
    (tmp_path / "nvidia").mkdir()
    (tmp_path / "nvidia/cuda_nvcc").symlink_to(installed)
    environ = hiding(on_standin, "site-packages/nvidia/cuda_nvcc", "/usr/local/cuda", "/opt/cuda")
    environ["PYTHONPATH"] += f":{tmp_path}"
    findings, results = doctor(environ)
    assert (findings["obstacle"], len(results)) == (None, 3)
    environ["XLA_FLAGS"] += " --xla_gpu_cuda_data_dir=/nowhere"
    assert "/nowhere from XLA_FLAGS" in doctor(environ)[0]["obstacle"]["fix"]


@pytest.mark.parametrize("flags", ["--xla_gpu_cuda_data_dir=/mine", "/a/file/of/flags", "--other"])
def test_the_repair_respects_the_users_flags(flags, tmp_path, monkeypatch):
    folder = tmp_path / "nvidia/cuda_nvcc"
    (folder / "nvvm/libdevice").mkdir(parents=True)
    (folder / "nvvm/libdevice/libdevice.10.bc").touch()
    monkeypatch.syspath_prepend(tmp_path)
    environ = {"XLA_FLAGS": flags}
    point_xla_at_libdevice(environ)
    added = f" --xla_gpu_cuda_data_dir={folder}" if flags == "--other" else ""
    assert environ == {"XLA_FLAGS": flags + added}


@pytest.fixture
def probe(tmp_path, monkeypatch):
    """Replaces the probe with one that crashes in the step `crash`, and hangs in `hang`."""
    script = tmp_path / "probe.py"
    script.write_text(
        "import os, sys, time\n"
        "for step in sys.argv[1:]:\n"
        "    print(f'\\n@start {step}\\nF0000 00:00:1.0 7 a.cc:1] last words', flush=True)\n"
        "    step == 'crash' and os._exit(3)\n"
        "    step == 'hang' and time.sleep(600)\n"
        "    print('@end {\"value\": true}', flush=True)\n"
    )
    monkeypatch.setattr(checks.tensorflow_probe, "__file__", str(script))


def test_the_checks_go_on_after_a_crash(probe):
    outcomes = checks.run(["first", "crash", "last"])
    assert [outcome.value for outcome in outcomes.values()] == [True, None, True]
    assert "last words" in diagnosis.explain(outcomes["crash"]).cause


def test_a_check_that_hangs_is_stopped(probe):
    outcomes = checks.run(["hang", "last"], time_limit=0.5)
    assert list(outcomes) == ["hang"]
    assert diagnosis.explain(outcomes["hang"]).kind == "timed_out"


def test_the_checks_expect_the_values_that_a_cpu_computes():
    assert checks.tensorflow_probe.matmul()
    assert checks.tensorflow_probe.xla()


@slow
def test_the_doctor_runs_nothing_on_a_gpu_that_another_job_has_claimed(on_standin):
    uuid = "GPU-00000000-fake"
    assert claims.claim([uuid])
    try:
        findings, results = doctor(on_standin | {"FAKE_GPUS": "0"}, "--share_gpus")
    finally:
        claims.release([uuid])
    assert (findings["chosen"], set(results.values())) == ([uuid], {"claimed"})


def test_a_job_waits_for_the_gpu_that_the_doctor_is_checking(gpus, launch):
    gpus("0")
    with claims.for_checks(["GPU-00000000-fake"]):
        job = launch()
        read_until(job.stderr, "Waiting for the doctor")
    assert job.stdout.readline() == "GPU-00000000-fake\n"


def failure(message, kind=tf.errors.InternalError):
    return kind(None, None, message)


def test_only_errors_from_cuda_on_a_local_gpu_are_diagnosed(monkeypatch):
    monkeypatch.setattr(checks, "run", lambda *_: pytest.fail("it ran the checks"))
    missing = failure("libdevice not found at ./libdevice.10.bc")
    assert diagnosis.diagnose(missing) is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a")
    wrapped = RuntimeError("in a layer")
    wrapped.__cause__ = missing
    assert "nvidia-cuda-nvcc-cu12" in diagnosis.diagnose(wrapped)
    assert diagnosis.diagnose(ValueError("cuDNN")) is None
    assert diagnosis.diagnose(failure("Incompatible shapes")) is None
    assert diagnosis.diagnose(failure("cuda", tf.errors.ResourceExhaustedError)) is None


def test_a_gpu_with_no_room_for_the_checks_is_not_called_faulty(monkeypatch):
    full = Outcome("matmul:0", error="cudaSetDevice() on GPU:0 failed. Status: out of memory")
    outcomes = {"listing": Outcome("listing", [[8, 0]]), "matmul:0": full}
    monkeypatch.setattr(checks, "run", lambda *_: outcomes)
    monkeypatch.setattr(diagnosis, "_fault_of_own_gpu", diagnosis._fault_of_own_gpu.__wrapped__)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a")
    assert diagnosis.diagnose(failure("CudnnRNNV3 got a wrong shape")) is None


def train(environ, name, folder, *flags):
    flags = [*TINY[name], "--train_steps=2", f"--model_dir={folder}", *flags]
    return python("-m", f"recipes.{name}", *flags, env=environ)


@slow
def test_a_recipe_names_an_old_cudnn(on_standin, tmp_path):
    done = train(on_standin | {"FAKE_FAULTS": "old_cudnn"}, "shakespeare", tmp_path, "--noxla")
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "cuDNN 9.1.2 was loaded" in done.stderr


@slow
def test_a_recipe_names_a_fault_of_the_driver(on_standin, tmp_path):
    done = train(on_standin | {"FAKE_FAULTS": "suspended"}, "template", tmp_path, "--require_gpus")
    assert (done.returncode, "nvidia_uvm" in done.stderr) == (1, True), done.stderr


@slow
def test_a_step_that_xla_cannot_compile_names_the_missing_file(on_standin):
    command = ["-m", "tests.support.standin.count", "template", *TINY["template"]]
    done = python(*command, env=hiding(on_standin, "ptxas"))
    assert "XLA cannot find ptxas" in done.stderr, done.stderr


@pytest.mark.estimator
def test_advice_in_the_estimators_environment_names_it(gpus):
    gpus("0")
    command = [ROOT / ".venv-estimator/bin/python", "-m", "common.devices"]
    report = subprocess.run(command, capture_output=True, text=True, env=os.environ).stdout
    assert "make train-census-estimator CUDA=1" in report
    assert "make install" not in report
    assert sys.executable not in report


@slow
def test_a_launched_script_keeps_its_traceback_and_gets_the_diagnosis(on_standin, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import keras\nkeras.layers.Conv1D(2, 2)(keras.ops.ones([1, 4, 1]))\n")
    done = python("-m", "common.launch", script, env=on_standin | {"FAKE_FAULTS": "old_cudnn"})
    assert (done.returncode, "Traceback" in done.stderr) == (1, True), done.stderr
    assert "cuDNN 9.1.2 was loaded" in done.stderr
