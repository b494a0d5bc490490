"""This folder goes on PYTHONPATH, so that a script's Python children run `sitecustomize` too."""
