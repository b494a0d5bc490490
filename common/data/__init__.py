"""From the --data flag to training, validation and test splits."""
