"""What the launcher adds to a script's calls of `fit`: a performance report, and checkpoints."""
