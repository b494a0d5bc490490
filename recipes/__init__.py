"""Self-contained training scripts. Run one with `python -m recipes.NAME`."""
