"""`import common.autogpu` claims the least busy GPU, for any framework.

Import it before anything starts CUDA. RECIPES_GPUS (`auto`, a number or `all`) and
RECIPES_GPU_WAIT (seconds) take the place of --gpus and --gpu_wait. `choice` holds the result.
"""

import os

from common import devices

choice = devices.claim_gpus(
    devices.GpuSettings(
        gpus=os.environ.get("RECIPES_GPUS", "auto"),
        gpu_wait=float(os.environ.get("RECIPES_GPU_WAIT", "0")),
    )
)
