"""Names the installation fault behind a failure, from an error code or from TensorFlow's log."""

import functools
import importlib.metadata
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from common.hardware.gpus import checks
from common.hardware.gpus.checks import CHECKS, Outcome
from common.hardware.gpus.choice import DRIVER_MISMATCH, Obstacle
from common.hardware.gpus.grants import CVD

CUDA_DATA_DIR = "--xla_gpu_cuda_data_dir="

_NVML_VERSION_MISMATCH = 18
_CUDA_INIT_FAULTS = {
    803: DRIVER_MISMATCH,
    804: DRIVER_MISMATCH,
    999: Obstacle(
        "driver_suspended",
        "the driver cannot start CUDA (cuInit returns 999), which is usual after a suspend",
        "Close the programs that use the GPU and run "
        "`sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`, or reboot.",
    ),
}
_NO_LIBDEVICE = re.compile(r"libdevice not found|libdevice is required|Can't find libdevice")
_NO_PTXAS = re.compile(
    r"No PTX compilation provider|(?:find|launch|invoke|get)\b[^.\n]*\bptxas|ptxas[^.\n]*not found"
)
_CUDNN_VERSIONS = re.compile(r"CuDNN library: ([\d.]*\d) but source was compiled with: ([\d.]*\d)")
_OLD_DRIVER = re.compile(r"driver version is insufficient|UNSUPPORTED_PTX_VERSION")
# An error with one of these words may come from the installation. Others come from the program.
_MENTIONS_CUDA = re.compile(r"(?i)dnn|blas|cuda|ptx|libdevice|nvlink|JIT compilation|autotun")
# How a second process fails on a healthy GPU that is full, or that admits only one process.
_GPU_IS_TAKEN = re.compile(r"(?i)out.of.memory|ALLOC_FAILED|DEVICES?_?UNAVAILABLE|busy or unavail")
_LOGGED_ERROR = re.compile(r"^(?:[EF]\d{4} \S+ +\d+|\S+ \S+: [EF]) \S+\] (.+)", re.M)


def diagnose(error: BaseException) -> str | None:
    """The cause and the fix, if a fault of the GPU installation explains `error`.

    We keep TensorFlow's log quiet, and its errors seldom name the cause. So this may run the
    doctor's checks on this process's own GPU, which takes a few seconds.
    """
    message = "\n".join(map(str, _tensorflow_errors(error)))
    if not (os.environ.get(CVD) and _MENTIONS_CUDA.search(message)):
        return None
    fault = _known_fault(message) or _fault_of_own_gpu()
    return f"The GPU installation has a fault: {fault}" if fault else None


def _tensorflow_errors(error: BaseException | None) -> Iterator[BaseException]:
    """Those among `error` and its causes, since Keras and scripts wrap TensorFlow's errors."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if "OpError" in kinds and "ResourceExhaustedError" not in kinds:
            yield error
        error = error.__cause__ or error.__context__


@functools.cache
def _fault_of_own_gpu() -> Obstacle | None:
    outcomes = checks.run(["listing", *(f"{name}:0" for name in CHECKS)])
    if not outcomes["listing"].value:
        return driver_fault(os.environ)
    failed = [outcome for outcome in outcomes.values() if outcome.error]
    explained = (each for each in failed if not _GPU_IS_TAKEN.search(each.error + each.log))
    return next(map(explain, explained), None)


def driver_fault(
    environ: Mapping[str, str], time_limit: float = checks.TIME_LIMIT
) -> Obstacle | None:
    """The fault that the driver's own error codes show. This does not import TensorFlow."""
    outcome = checks.run(["driver"], environ, time_limit)["driver"]
    if not isinstance(outcome.value, dict):
        return explain(outcome)
    if outcome.value.get("nvml") == _NVML_VERSION_MISMATCH:
        return DRIVER_MISMATCH
    return _CUDA_INIT_FAULTS.get(outcome.value.get("cuda", 0))


def explain(outcome: Outcome) -> Obstacle:
    """The cause of a step's failure. If we do not know it, this quotes TensorFlow."""
    name = outcome.step.partition(":")[0]
    subject = f"the {CHECKS[name]}" if name in CHECKS else "starting CUDA"
    if outcome.timed_out:
        doctor = f"{shlex.quote(sys.executable)} -m common.devices"
        return Obstacle(
            "timed_out",
            f"{subject} hung: {outcome.error}",
            "See whether nvidia-smi answers, and reboot if it does not. On a slow machine or a "
            f"very new GPU, run `{doctor} --time_limit=3600`.",
        )
    for text in (outcome.error, outcome.log):  # The log may also hold warnings about other faults.
        if fault := _known_fault(text, outcome.cudnn_path):
            return fault
    error = re.sub(r"\{\{function_node \S+\}\} ", "", outcome.error).strip().partition("\n")[0]
    cause = f"{subject} failed" + (f" ({error})" if error else "")
    # TensorFlow 2.15 logs "Unable to register" errors on healthy machines too.
    logged = (line for line in _LOGGED_ERROR.findall(outcome.log) if "to register" not in line)
    if line := next(logged, ""):
        cause += f', and TensorFlow logged "{line.strip()}"'
    fix = "Search for that message, or set TF_CPP_MIN_LOG_LEVEL=0 on a run to see the whole log."
    return Obstacle("check_failed" if name in CHECKS else "cuda_failed", cause, fix)


def _known_fault(text: str, cudnn_path: str = "") -> Obstacle | None:
    if versions := _CUDNN_VERSIONS.search(text):
        return _wrong_cudnn(versions[1], versions[2], cudnn_path)
    if _NO_LIBDEVICE.search(text):
        return _missing_for_xla("libdevice")
    if _NO_PTXAS.search(text):
        return _missing_for_xla("ptxas")
    if _OLD_DRIVER.search(text):
        cause = "the NVIDIA driver is too old for the CUDA libraries"
        return Obstacle("old_driver", cause, "Upgrade the driver, and reboot.")
    return None


def _missing_for_xla(file: str) -> Obstacle:
    fix = f"The file is part of nvidia-cuda-nvcc-cu12. {how_to_install()}"
    given = re.search(rf"{CUDA_DATA_DIR}(\S+)", os.environ.get("XLA_FLAGS", ""))
    if given and not given[1].strip("\"'").endswith("nvidia/cuda_nvcc"):
        fix = f"Remove {given[0]} from XLA_FLAGS, or correct it. {fix}"
    return Obstacle(f"no_{file}", f"XLA cannot find {file}, which it needs to compile", fix)


def _wrong_cudnn(loaded: str, needed: str, path: str) -> Obstacle:
    source = f" from {path}" if path else ""
    cause = f"cuDNN {loaded} was loaded{source}, but TensorFlow was built for cuDNN {needed}"
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    first = next((folder for folder in folders if any(Path(folder).glob("libcudnn.so*"))), None)
    remove = f"Remove {first} from LD_LIBRARY_PATH" if first else "Remove that copy"
    return Obstacle("old_cudnn", cause, f"{remove}, and install the right one. {how_to_install()}")


def how_to_install() -> str:
    """How to get the CUDA libraries into the environment that this process runs in."""
    pip = f"{shlex.quote(sys.executable)} -m pip install"
    if version := _estimator_version():
        return (
            "Run `make train-census-estimator CUDA=1`, which installs into the Estimator's "
            f"environment (.venv-estimator), or `{pip} 'tensorflow[and-cuda]=={version}'`."
        )
    return f"Run `make install CUDA=1`, or `{pip} 'tensorflow[and-cuda]' 'nvidia-cudnn-cu12<9.11'`."


def _estimator_version() -> str:
    """TensorFlow's version if it is 2.15, the last that has `tf.estimator`."""
    installed = importlib.metadata.distributions(name="tensorflow")
    return next((each.version for each in installed if each.version.startswith("2.15.")), "")
