"""Computing on another machine, and keeping TensorFlow's servers closed to everyone else.

    client's TensorFlow -> relay -> (network or ssh) -> gateway -> worker's TensorFlow

`client` and `link` are the client's side. `gateway` and `server` are the worker's. `private` hides
each TensorFlow server behind a Unix socket. A cluster uses `private`, `relay` and `keys` as well.
"""
