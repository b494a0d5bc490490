"""What runs on the other machine. It is sent as source, and uses only the standard library."""
