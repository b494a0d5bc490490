"""Why TensorFlow cannot use a GPU that the driver offers, found without importing TensorFlow."""

import ctypes
import dataclasses
import importlib.metadata
import importlib.util
import os
import platform
import re
import runpy
import sys
from collections.abc import Iterator, MutableMapping, Sequence
from pathlib import Path

from common.hardware.gpus import checks, diagnosis
from common.hardware.gpus.acquire import KERNEL_CACHE
from common.hardware.gpus.choice import Choice, Obstacle
from common.hardware.gpus.diagnosis import CUDA_DATA_DIR, how_to_install
from common.hardware.gpus.grants import CVD
from common.hardware.gpus.inventory import Gpu

# The values for TensorFlow 2.22, whose build_info leaves them out.
_DEFAULT_BUILD_INFO: dict[str, object] = {
    "cuda_version": "12",
    "cudnn_version": "9",
    "cuda_compute_capabilities": ["sm_60", "compute_90"],
}


def point_xla_at_libdevice(environ: MutableMapping[str, str] = os.environ) -> None:
    """Tells XLA where pip installed libdevice and ptxas, unless the user has named a folder.

    XLA looks there by itself only in some versions, and only beside TensorFlow's own folder.
    Call this before TensorFlow's first op.
    """
    flags = environ.get("XLA_FLAGS", "").strip()
    if CUDA_DATA_DIR in flags or (flags and not flags.startswith("--")):  # It may name a file.
        return
    for folder in (Path(entry, "nvidia/cuda_nvcc").absolute() for entry in sys.path):
        if os.path.exists(folder / "nvvm/libdevice/libdevice.10.bc"):
            quoted = f'"{folder}"' if " " in str(folder) else folder
            environ["XLA_FLAGS"] = f"{flags} {CUDA_DATA_DIR}{quoted}".strip()
            return


def as_tensorflow_sees_it(
    choice: Choice,
    found: int,
    capabilities: Sequence[Sequence[int] | None] = (),
    cause: Obstacle | None = None,
) -> Choice:
    """Corrects a choice of which TensorFlow lists only `found` GPUs, with these `capabilities`.

    Pass the `cause` of a shortfall if it is already known. A broken installation is reported in
    place of busy GPUs, because waiting would not help.
    """
    pairs = zip(choice.gpus, capabilities, strict=False)
    cautions = list(choice.cautions) if found else []  # They do not apply without a GPU.
    cautions += [text for gpu, level in pairs if level for text in _cautions(gpu, level)]
    choice = dataclasses.replace(choice, cautions=tuple(dict.fromkeys(cautions)))
    if found < len(choice.gpus):
        obstacle = (None if found else installation_problem()) or cause or _why_not_listed(choice)
        return dataclasses.replace(choice, gpus=choice.gpus[:found], obstacle=obstacle)
    if not found and choice.obstacle and choice.obstacle.kind == "busy":
        return dataclasses.replace(choice, obstacle=installation_problem() or choice.obstacle)
    return choice


def environ_for(choice: Choice) -> dict[str, str]:
    """The environment in which a recipe would run on these GPUs."""
    environ = {**os.environ, CVD: ",".join(gpu.uuid for gpu in choice.gpus)}
    environ.setdefault(*KERNEL_CACHE)
    point_xla_at_libdevice(environ)
    return environ


def _why_not_listed(choice: Choice) -> Obstacle:
    environ = environ_for(choice)
    if fault := diagnosis.driver_fault(environ):
        return fault
    return diagnosis.explain(checks.run(["listing"], environ)["listing"])


def installation_problem() -> Obstacle | None:
    if (package := _tensorflow_folder()) is None:
        return Obstacle("no_tensorflow", "TensorFlow is not installed", how_to_install())
    build = _build_info(package)
    if not build.get("is_cuda_build"):
        if (machine := platform.machine()) != "x86_64":
            cause = f"TensorFlow's packages for {machine} support only the CPU"
            fix = (
                "Reinstalling will not help. Use a GPU in an x86-64 machine, with --run_on=HOST, "
                "or build TensorFlow with CUDA from its source. --gpus=0 uses the CPU."
            )
            return Obstacle("cpu_build", cause, fix)
        cause = "this TensorFlow is a CPU-only build"
        return Obstacle("cpu_build", cause, f"Uninstall it. {how_to_install()}")
    cuda, cudnn = (str(build[key]).split(".")[0] for key in ("cuda_version", "cudnn_version"))
    # TensorFlow lists no GPU unless all of these load. See its dlopen_checker.cc.
    versions = dict.fromkeys(("cudart", "cublas", "cublasLt", "cusparse"), cuda)
    versions |= {"cufft": "11", "cusolver": "11", "cudnn": cudnn}
    needed = (f"lib{name}.so.{version}" for name, version in versions.items())
    if missing := [name for name in needed if not _can_load(name, package.parent)]:
        cause = f"CUDA libraries are missing ({', '.join(missing)})"
        return Obstacle("no_cuda_libraries", cause, how_to_install())
    return None


def _cautions(gpu: Gpu, capability: Sequence[int]) -> Iterator[str]:
    """What will be slow or fail on a GPU that TensorFlow does list."""
    major, minor = capability
    subject = f"GPU {gpu.index} (compute capability {major}.{minor})"
    package = _tensorflow_folder()
    built_for = str(_build_info(package)["cuda_compute_capabilities"]) if package else ""
    targets = [int(target) // 10 for target in re.findall(r"\d+", built_for)]
    if targets and major > max(targets):
        yield (
            f"{subject} is newer than this TensorFlow, so the driver must first compile "
            "TensorFlow's kernels. That may take 30 minutes, on the first run only."
        )
    if (major, minor) < (7, 5) and _cudnn_version() >= (9, 11):
        yield f"cuDNN 9.11 and later have no code for {subject}. {how_to_install()}"


def _tensorflow_folder() -> Path | None:
    spec = importlib.util.find_spec("tensorflow")
    return Path(spec.origin).parent if spec and spec.origin else None


def _build_info(package: Path) -> dict[str, object]:
    """`tf.sysconfig.get_build_info()`, without the seconds that importing TensorFlow takes."""
    recorded = runpy.run_path(str(package / "python/platform/build_info.py"))["build_info"]
    return _DEFAULT_BUILD_INFO | dict(recorded)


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
