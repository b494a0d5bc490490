"""What every other layer needs: flags, errors, messages, files and the TensorFlow import."""
