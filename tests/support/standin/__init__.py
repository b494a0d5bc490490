"""Stand-in CUDA libraries, which TensorFlow takes for real GPUs.

So its own placer, Grappler, XLA compiler and executor run the GPU path. Copies are real. Kernels do
nothing, and are counted: placement and counts are true, values and times are not. A graph whose
shapes or loops depend on a kernel's result, such as sampling, cannot finish.

    python -m tests.support.standin -m tests.support.standin.count shakespeare --gpus=2

FAKE_GPUS lists the GPUs, as in fake_nvml.c. FAKE_CUDA_CC is their compute capability, as in 70.
FAKE_FAULTS lists faults of the installation:

    driver_upgraded   NVML returns 18, and cuInit 803     suspended     cuInit returns 999
    no_start          cuInit fails with another code      old_cudnn     cuDNN is version 9.1
    cudnn_fails, cudnn_crashes, cudnn_hangs               cudnnCreate does so

`hiding` removes files such as libdevice and ptxas from a process's view.
"""

import importlib.util
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
VERSIONS = {
    **{"cuda": 1, "cudart": 12, "cublas": 12, "cublasLt": 12, "cudnn": 9},
    **{"cufft": 11, "cusolver": 11, "cusparse": 12, "nccl": 2},
}
# What a function does if the C files leave it out: by the first pattern that fits its name.
DEFAULTS = {
    "LaunchKernel": "count(LAUNCHES);",
    "^cudnnRNNForward": "count(CUDNN_RNN);",
    "^ncclAllReduce": "count(NCCL);",
    "^(cudnn|cublas|cublasLt|cusolverDn|cusparse)Create": "*out = calloc(1, 512);",
    "": "",
}


def _folder_of(package: str) -> Path:
    return Path(importlib.util.find_spec(package).submodule_search_locations[0])


def _defaults(include: Path) -> str:
    """A weak definition of every function that TensorFlow may look up."""
    lists = (include / f"tensorflow/compiler/xla/tsl/cuda/{name}.inc" for name in VERSIONS)
    names = {name for path in lists for name in re.findall(r'"(\w+)"', path.read_text())}
    lines = ['#include "standin.h"']
    for i, body in enumerate(DEFAULTS.values()):
        lines.append(f"static int default_{i}(void **out) {{ {body} return 0; }}")
    for name in sorted(names):
        i = next(i for i, pattern in enumerate(DEFAULTS) if re.search(pattern, name))
        lines.append(f'int {name}(void **) __attribute__((weak, alias("default_{i}")));')
    return "\n".join(lines)


def build(folder: Path) -> dict[str, str]:
    """Returns the environment variables under which a process finds two idle GPUs."""
    include = _folder_of("tensorflow") / "include"
    (folder / "defaults.c").write_text(_defaults(include))
    sources = [HERE / "driver.c", HERE / "libraries.c", folder / "defaults.c"]
    headers = [f"-I{HERE}", f"-I{include}/third_party/gpus/cuda/include"]
    cc = ["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic"]  # TensorFlow exports the same names.
    subprocess.run([*cc, *headers, *sources, "-o", folder / "standin.so"], check=True)
    subprocess.run(
        [*cc, HERE.parent / "fake_nvml.c", "-o", folder / "libnvidia-ml.so.1"], check=True
    )
    subprocess.run([*cc, HERE / "hide.c", "-o", folder / "hide.so", "-ldl"], check=True)
    for name, version in VERSIONS.items():
        (folder / f"lib{name}.so.{version}").symlink_to("standin.so")
    xla_flags = [
        "--xla_gpu_enable_command_buffer=",  # Or a CUDA graph would hide the launches.
        "--xla_gpu_autotune_level=0",  # There is nothing to time.
        "--xla_gpu_enable_triton_gemm=false",
    ]
    return {
        "LD_LIBRARY_PATH": str(folder),
        "FAKE_GPUS": "0 0",
        "XLA_FLAGS": " ".join(xla_flags),
    }


def hiding(environ: dict[str, str], *words: str) -> dict[str, str]:
    """`environ`, in which no file exists whose path contains one of the words."""
    library = Path(environ["LD_LIBRARY_PATH"], "hide.so")
    return environ | {"LD_PRELOAD": str(library), "FAKE_HIDDEN": " ".join(words)}
