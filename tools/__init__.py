"""Tools for working on this checkout."""
