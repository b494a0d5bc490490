"""Computing on another machine: the worker, its client and what keeps both private."""
