from common.hardware.gpus.inventory import has_bfloat16 as has_bfloat16  # Temporary.
