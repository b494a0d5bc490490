"""`python -m common.runs`: lists and compares run folders. Nothing here imports TensorFlow."""
