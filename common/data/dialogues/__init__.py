"""Dialogues: their formats, splits, subwords and batches."""
