"""Which GPUs to use. Only a child process imports TensorFlow, so this suits any framework."""
