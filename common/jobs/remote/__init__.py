"""The code for a job's host. It is sent as source, and uses only the standard library."""
