"""Which GPUs to use. Nothing here imports TensorFlow, so any framework can rely on it."""
