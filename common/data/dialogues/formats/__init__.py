"""One reader for each way that dialogues are saved. `reading` chooses among them."""
