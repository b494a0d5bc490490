"""Tries the driver and TensorFlow on the visible GPUs: tensorflow_probe.py STEP...

This runs as a separate process, because a broken installation can crash or hang it. A step is
`driver`, `listing`, or a check with the position of its GPU, such as `cudnn:0`. Each step prints
one marked line when it starts and one when it ends. TensorFlow's log for it lies between the two.
"""

import contextlib
import ctypes
import functools
import json
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path

START, END = "@start ", "@end "


def driver() -> dict[str, int]:
    """The status with which NVML and CUDA start. 0 means success."""
    codes = {}
    with contextlib.suppress(OSError, AttributeError):  # The library is not installed.
        codes["nvml"] = ctypes.CDLL("libnvidia-ml.so.1").nvmlInit_v2()
    with contextlib.suppress(OSError, AttributeError):
        codes["cuda"] = ctypes.CDLL("libcuda.so.1").cuInit(0)
    return codes


def listing() -> list[list[int] | None]:
    """The compute capability of each GPU that TensorFlow lists. This uses no GPU memory."""
    import tensorflow as tf

    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    return [each.get("compute_capability") for each in details]


def matmul() -> bool:
    """Like each check, it returns whether the GPU computed the right value."""
    import tensorflow as tf

    matrix = tf.constant([[1.0, 2.0], [3.0, 4.0]])
    return _is_close(tf.matmul(matrix, matrix).numpy()[1, 1], 22)


def cudnn() -> bool:
    """One step of an LSTM with one unit, in which every gate receives 0.5 * 1 + 0.5 + 0.5."""
    import tensorflow as tf

    zero = tf.constant([[[0.0]]])
    output = tf.raw_ops.CudnnRNNV3(
        input=tf.constant([[[1.0]]]),
        input_h=zero,
        input_c=zero,
        params=tf.constant([0.5] * 16),
        sequence_lengths=[1],
    )[0]
    gate = 1 / (1 + math.exp(-1.5))
    return _is_close(output.numpy().item(), gate * math.tanh(gate * math.tanh(1.5)))


def xla() -> bool:
    """XLA takes `sin` and `pow` from libdevice, and assembles the kernel with ptxas."""
    import tensorflow as tf

    compiled = tf.function(lambda x: tf.sin(x) + x**x, jit_compile=True, autograph=False)
    return _is_close(compiled(tf.constant([1.0, 2.0])).numpy()[1], math.sin(2) + 4)


def _is_close(value: float, expected: float) -> bool:
    return math.isclose(value, expected, rel_tol=0.01)


@functools.cache
def _device_names(positions: frozenset[int]) -> dict[int, str]:
    """Shows TensorFlow only these GPUs, so that it takes no memory on the others."""
    import tensorflow as tf

    gpus = {
        i: gpu for i, gpu in enumerate(tf.config.list_physical_devices("GPU")) if i in positions
    }
    tf.config.set_visible_devices(list(gpus.values()), "GPU")
    for gpu in gpus.values():
        tf.config.experimental.set_memory_growth(gpu, True)
    tf.config.set_soft_device_placement(False)  # Otherwise the CPU could pass the check.
    return {position: f"GPU:{i}" for i, position in enumerate(gpus)}


def _check(check: Callable[[], bool], position: int, positions: frozenset[int]) -> bool:
    import tensorflow as tf

    with tf.device(_device_names(positions)[position]):
        return check()


def _loaded_cudnn() -> str:
    maps = Path("/proc/self/maps")
    found = re.search(r"/.*/libcudnn\.so[.\d]*$", maps.read_text() if maps.exists() else "", re.M)
    return found[0] if found else ""


def main(steps: list[str]) -> None:
    checks = {"matmul": matmul, "cudnn": cudnn, "xla": xla}
    positions = frozenset(int(step.partition(":")[2]) for step in steps if ":" in step)
    for step in steps:
        print(f"\n{START}{step}", flush=True)
        name, _, position = step.partition(":")
        outcome: dict[str, object] = {}
        try:
            if position:
                outcome["value"] = _check(checks[name], int(position), positions)
            else:
                outcome["value"] = driver() if name == "driver" else listing()
        except Exception as error:
            outcome = {"error": str(error) or repr(error), "cudnn_path": _loaded_cudnn()}
        print(f"\n{END}{json.dumps(outcome)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
