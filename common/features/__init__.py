"""Turning text and tables into the numbers that a model reads."""
