"""Training scripts, one in each file. Run one with `python -m recipes.NAME`."""
