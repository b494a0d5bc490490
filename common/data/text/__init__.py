"""Plain text: its splits, its vocabulary, and generating more of it."""
