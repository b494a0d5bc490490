"""Metrics and charts. These modules do not import TensorFlow."""
