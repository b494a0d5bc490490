"""What every other layer needs: flags, errors, messages, files and the TensorFlow import."""

import lazy_loader

__getattr__, _, _ = lazy_loader.attach(__name__, ["console"])
