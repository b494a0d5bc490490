"""Data that the user need not bring: the standard sets, TFDS and the built-in ones."""
