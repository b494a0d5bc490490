"""Reads users' files: archives, text, CSV, Parquet and Excel. Nothing here imports TensorFlow."""
