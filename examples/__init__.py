"""Short recipes that each show one thing. Run them as `python -m examples.NAME`."""
