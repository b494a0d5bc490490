"""Tables: their formats, splits, columns and predictions."""

import lazy_loader

__getattr__, _, _ = lazy_loader.attach(__name__, ["explanations", "scorecard"])
