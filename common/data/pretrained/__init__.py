"""A model from the Hugging Face hub or a folder: its files, and text in the form that it reads."""
