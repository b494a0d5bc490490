"""Why TensorFlow cannot use a GPU that the driver offers, found without importing it."""

import ctypes
import dataclasses
import importlib.metadata
import importlib.util
import re
import runpy
from collections.abc import Iterator, Sequence
from pathlib import Path

from common.hardware.gpus.choice import Choice, Obstacle
from common.hardware.gpus.inventory import Gpu

_INSTALL = (
    "Run `make install CUDA=1`, or `pip install 'tensorflow[and-cuda]' 'nvidia-cudnn-cu12<9.11'`."
)
# Of TensorFlow 2.22, whose build_info leaves them out.
_UNRECORDED: dict[str, object] = {
    "cuda_version": "12",
    "cudnn_version": "9",
    "cuda_compute_capabilities": ["sm_60", "compute_90"],
}


def as_tensorflow_sees_it(
    choice: Choice, found: int, capabilities: Sequence[Sequence[int] | None] = ()
) -> Choice:
    """Corrects a choice of which TensorFlow found only `found` GPUs, with these `capabilities`.

    A broken installation is named ahead of busy GPUs, since waiting would not help.
    """
    pairs = zip(choice.gpus, capabilities, strict=False)
    cautions = tuple(text for gpu, level in pairs if level for text in _cautions(gpu, level))
    choice = dataclasses.replace(choice, cautions=cautions)
    if found < len(choice.gpus):
        unexplained = Obstacle(
            "cuda_failed",
            f"CUDA started on {found} of the {len(choice.gpus)} chosen",
            "Run again with TF_CPP_MIN_LOG_LEVEL=0 to see its error; the driver may be too old.",
        )
        obstacle = (None if found else installation_problem()) or unexplained
        return dataclasses.replace(choice, gpus=choice.gpus[:found], obstacle=obstacle)
    if not found and choice.obstacle and choice.obstacle.kind == "busy":
        return dataclasses.replace(choice, obstacle=installation_problem() or choice.obstacle)
    return choice


def installation_problem() -> Obstacle | None:
    if (package := _tensorflow()) is None:
        return Obstacle("no_tensorflow", "TensorFlow is not installed", _INSTALL)
    build = _build(package)
    if not build.get("is_cuda_build"):
        cause = "this TensorFlow is a CPU-only build"
        return Obstacle("cpu_build", cause, f"Uninstall it. {_INSTALL}")
    cuda, cudnn = (str(build[key]).split(".")[0] for key in ("cuda_version", "cudnn_version"))
    # TensorFlow lists no GPU unless all of these load (its dlopen_checker.cc).
    versions = dict.fromkeys(("cudart", "cublas", "cublasLt", "cusparse"), cuda)
    versions |= {"cufft": "11", "cusolver": "11", "cudnn": cudnn}
    needed = (f"lib{name}.so.{version}" for name, version in versions.items())
    if missing := [name for name in needed if not _can_load(name, package.parent)]:
        cause = f"CUDA libraries are missing ({', '.join(missing)})"
        return Obstacle("no_cuda_libraries", cause, _INSTALL)
    return None


def _cautions(gpu: Gpu, capability: Sequence[int]) -> Iterator[str]:
    """What will go wrong on a GPU that TensorFlow does list."""
    major, minor = capability
    subject = f"GPU {gpu.index} (compute capability {major}.{minor})"
    package = _tensorflow()
    targets = (
        re.findall(r"\d+", str(_build(package)["cuda_compute_capabilities"])) if package else []
    )
    if targets and major > max(map(int, targets)) // 10:
        yield (
            f"{subject} is newer than this TensorFlow, so the driver must first compile its "
            "kernels, which may take 30 minutes. Set CUDA_CACHE_MAXSIZE=4294967296 so that it "
            "keeps them all for the next run."
        )
    if (major, minor) < (7, 5) and _cudnn_version() >= (9, 11):
        yield f"cuDNN 9.11 and later have no code for {subject}. {_INSTALL}"


def _tensorflow() -> Path | None:
    spec = importlib.util.find_spec("tensorflow")
    return Path(spec.origin).parent if spec and spec.origin else None


def _build(package: Path) -> dict[str, object]:
    recorded = runpy.run_path(str(package / "python/platform/build_info.py"))["build_info"]
    return _UNRECORDED | dict(recorded)


def _cudnn_version() -> tuple[int, ...]:
    try:
        return tuple(map(int, importlib.metadata.version("nvidia-cudnn-cu12").split(".")[:2]))
    except importlib.metadata.PackageNotFoundError:
        return ()


def _can_load(library: str, site_packages: Path) -> bool:
    if any(site_packages.glob(f"nvidia/*/lib/{library}")):
        return True
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
