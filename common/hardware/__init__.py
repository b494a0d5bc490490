"""Running a model on the chosen devices: placement, the training step and the saver."""
