"""Data that comes with the recipes or is downloaded: standard, TFDS and built-in data sets."""
