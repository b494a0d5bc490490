"""A script of the user's own: running it, and giving it devices that it does not ask for."""
