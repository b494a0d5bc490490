"""Users' files, as they really save them. Nothing here imports TensorFlow."""
