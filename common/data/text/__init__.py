"""Plain text: its splits and its vocabulary."""
