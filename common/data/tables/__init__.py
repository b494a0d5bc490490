"""Tables: their formats, splits, columns and predictions."""
