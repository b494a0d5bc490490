"""One run of a recipe for each combination of flags: `python -m common.sweep`."""
