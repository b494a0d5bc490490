"""Why TensorFlow cannot use a card that the driver offers, found without importing it."""

import ctypes
import dataclasses
import importlib.util
import runpy
from pathlib import Path

from common.hardware.gpus.choice import Choice, Obstacle

_INSTALL = "Run `make install`, or `pip install 'tensorflow[and-cuda]'`."


def as_tensorflow_sees_it(choice: Choice, found: int) -> Choice:
    """Corrects a choice of which TensorFlow found only `found` cards.

    A broken installation is named ahead of busy cards, since waiting would not help.
    """
    if found < len(choice.cards):
        unexplained = Obstacle(
            "cuda_failed",
            f"CUDA started on {found} of the {len(choice.cards)} chosen",
            "Run again with TF_CPP_MIN_LOG_LEVEL=0 to see its error; the driver may be too old.",
        )
        obstacle = (None if found else installation_problem()) or unexplained
        return dataclasses.replace(choice, cards=choice.cards[:found], obstacle=obstacle)
    if not found and choice.obstacle and choice.obstacle.kind == "busy":
        return dataclasses.replace(choice, obstacle=installation_problem() or choice.obstacle)
    return choice


def installation_problem() -> Obstacle | None:
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        return Obstacle("no_tensorflow", "TensorFlow is not installed", _INSTALL)
    package = Path(spec.origin).parent
    build = runpy.run_path(str(package / "python/platform/build_info.py"))["build_info"]
    if not build.get("is_cuda_build"):
        cause = "this TensorFlow is a CPU-only build"
        return Obstacle("cpu_build", cause, f"Uninstall it. {_INSTALL}")
    versions = {"cuda_version": "12", "cudnn_version": "9"}  # Of 2.22, which does not record them.
    cuda, cudnn = (str(build.get(key, usual)).split(".")[0] for key, usual in versions.items())
    needed = (f"libcudart.so.{cuda}", f"libcublas.so.{cuda}", f"libcudnn.so.{cudnn}")
    if missing := [name for name in needed if not _can_load(name, package.parent)]:
        cause = f"CUDA libraries are missing ({', '.join(missing)})"
        return Obstacle("no_cuda_libraries", cause, _INSTALL)
    return None


def _can_load(library: str, site_packages: Path) -> bool:
    if any(site_packages.glob(f"nvidia/*/lib/{library}")):
        return True
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
