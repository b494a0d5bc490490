"""The remote host's side. It is sent as source, and uses only the standard library."""
