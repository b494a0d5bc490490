"""`import common.autogpu` claims the least busy GPU, for any framework.

Import it before anything starts CUDA. RECIPES_GPUS (`auto`, a number or `all`) and
RECIPES_GPU_WAIT (seconds) take the place of --gpus and --gpu_wait. `choice` holds the result.
"""

import os

from common import devices
from common.base.errors import UserError

try:
    _wait = float(os.environ.get("RECIPES_GPU_WAIT") or 0)
except ValueError:
    raise UserError("RECIPES_GPU_WAIT must be a number of seconds, such as 600.") from None

choice = devices.claim_gpus(
    devices.GpuSettings(gpus=os.environ.get("RECIPES_GPUS") or "auto", gpu_wait=_wait)
)
