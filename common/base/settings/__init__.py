"""The flags that several layers read."""
