"""`python -m common.sweep`: trains a recipe or a script once for each combination of flags."""
