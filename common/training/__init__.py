"""One training run: its folder, checkpoints, progress, summaries and signals."""
