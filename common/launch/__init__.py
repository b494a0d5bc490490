"""Runs a user's own script, unedited, on the devices that the flags choose."""
