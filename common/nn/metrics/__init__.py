"""Scores, and pictures of them. Plain NumPy, with no TensorFlow."""
