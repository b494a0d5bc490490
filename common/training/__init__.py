"""One training run: its folder, checkpoints, progress, summaries and signals."""

import lazy_loader

__getattr__, _, _ = lazy_loader.attach(__name__, ["estimator_loop", "export"])
