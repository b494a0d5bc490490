"""Keras layers that give the same results on any device, and are fast on each."""
