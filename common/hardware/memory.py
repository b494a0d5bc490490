"""What to tell a user whose GPU has run out of memory."""

import contextlib
import math
import os
import re

from common.base.backend import tf
from common.hardware.gpus.grants import CVD
from common.hardware.gpus.inventory import read_inventory

_UNITS = {"B": 0, "bytes": 0, "KiB": 10, "MiB": 20, "GiB": 30, "TiB": 40}
_SCRIPT_ADVICE = (
    "Lower the batch size. The optimizer's `gradient_accumulation_steps` then keeps the effective "
    "batch as it was. Mixed precision and more --gpus also help."
)


def explain(error: BaseException, advice: str = _SCRIPT_ADVICE) -> str:
    """Says what was asked for, what the GPUs have, and then gives the `advice`."""
    message = str(error)
    gpus = [] if re.search("CPU:|allocator (mkl)?cpu", message) else _gpus_in_use()
    lines = [f"{'The GPU' if gpus else 'The device'} ran out of memory{_request(message)}."]
    return "\n".join([*lines, *gpus, advice])


def _request(message: str) -> str:
    """TensorFlow names a tensor's shape, and XLA names a size."""
    if tensor := re.search(r"shape ?\[([\d, ]*)\] and type (\w+)", message):
        shape = [int(size) for size in re.findall(r"\d+", tensor[1])]
        with contextlib.suppress(TypeError):  # The type has no fixed size.
            dtype = tf.as_dtype({"float": "float32"}.get(tensor[2], tensor[2]))
            size = _size(math.prod(shape) * dtype.size)
            return f" when it was asked for {size}, for a {dtype.name} tensor of shape {shape}"
    if found := re.search(rf"allocat\w+ (?:request for )?([\d.]+) ?({'|'.join(_UNITS)})", message):
        return f" when it was asked for {_size(float(found[1]) * 2 ** _UNITS[found[2]])}"
    return ""


def _gpus_in_use() -> list[str]:
    claimed = os.environ.get(CVD, "").split(",")
    by_uuid = {gpu.uuid: gpu for gpu in read_inventory().gpus} if any(claimed) else {}
    lines = []
    for number, uuid in enumerate(claimed):
        if (gpu := by_uuid.get(uuid)) and gpu.memory_total:
            line = f"GPU {gpu.index} ({gpu.name}) has {_size(gpu.memory_total)}."
            with contextlib.suppress(ValueError):  # The program has hidden it from TensorFlow.
                peak = tf.config.experimental.get_memory_info(f"GPU:{number}")["peak"]
                line += f" This process had used up to {_size(peak)} of it."
            if gpu.processes > 1:
                line += " Other processes are using it too."
            lines.append(line)
    return lines


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
