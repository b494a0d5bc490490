"""`python -m common.sweep`: trains a recipe once for each combination of flags."""
