"""Builds the job's Python environment, or reuses an earlier job's. It needs no root access."""

import fcntl
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

_FRAMEWORK = ("tensorflow", "keras")  # Their versions decide which saved files open.


def has_ensurepip() -> bool:
    """Debian and Ubuntu leave it out of Python, and adding it needs root access."""
    return importlib.util.find_spec("ensurepip") is not None


def prepare(home: Path, wanted: Mapping[str, str], cuda: bool = False) -> str:
    """Returns the environment's Python. `wanted` maps each package to its requirement.

    CUDA is installed if this host has a driver, or if `cuda` asks for it, as a login node must.
    """
    wanted = dict(wanted)
    driver = ("/proc/driver/nvidia/version", "/usr/lib/wsl/lib/libcuda.so")
    if "tensorflow" in wanted and (cuda or any(map(os.path.exists, driver))):
        wanted["tensorflow"] = wanted["tensorflow"].replace("tensorflow", "tensorflow[and-cuda]")
        wanted["nvidia-cudnn-cu12"] = "nvidia-cudnn-cu12<9.11"  # Later ones drop Pascal and Volta.
    tensorflow, keras = (wanted.get(name, "").partition("==")[2] or "any" for name in _FRAMEWORK)
    folder = home / f"environments/py3.{sys.version_info.minor}-tf{tensorflow}-keras{keras}"
    python, record = folder / "bin/python", folder / "installed.json"
    folder.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say(f"Waiting for another job to set up {folder}.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if record.exists() and python.exists():
            installed = json.loads(record.read_text())
        else:
            _say(f"Building an environment in {folder}. This takes a few minutes, once.")
            bare = [] if has_ensurepip() else ["--without-pip"]
            if not _succeeds([sys.executable, "-m", "venv", "--clear", *bare, str(folder)]):
                _give_up("Python could not make an environment")
            installed = {}
        if new := [name for name in wanted if installed.get(name) != wanted[name]]:
            if installed:
                _say(f"Adding {', '.join(new)} to {folder}.")
            _install(python, wanted, spare_pip=home / "pip")
            record.with_suffix(".partial").write_text(json.dumps(installed | wanted))
            record.with_suffix(".partial").replace(record)
    return str(python)


def _install(python: Path, wanted: Mapping[str, str], spare_pip: Path) -> None:
    pip = [str(python), "-P", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    library = "" if has_ensurepip() else str(spare_pip)
    if _succeeds([*pip, *wanted.values()], library):
        return
    # Another Python or processor may have no build of the exact version that the user has.
    loose = [line if name in _FRAMEWORK else name for name, line in wanted.items()]
    if loose != list(wanted.values()):
        _say("Trying again, with any version of the packages other than TensorFlow and Keras.")
        if _succeeds([*pip, *loose], library):
            return
    _give_up("pip could not install the packages")


def _succeeds(command: list[str], library: str = "") -> bool:
    environ = {**os.environ, "PYTHONPATH": library}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, env=environ)
    return done.returncode == 0


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _give_up(cause: str) -> None:
    raise SystemExit(
        f"Error: {cause} on {os.uname().nodename}. Its reason is above.\n"
        "Fix that, or name a Python there that has TensorFlow: --remote_python=PATH."
    )
