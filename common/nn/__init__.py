"""Layers, decoding, schedules and metrics. docs/reference.md describes each name."""

from typing import TYPE_CHECKING

from common.base import faces

if TYPE_CHECKING:
    from common.nn import decoding, repeats
    from common.nn.columns import Buckets, Crosses, Curves, Lookup, Ramps
    from common.nn.decoding import NEVER
    from common.nn.dropout import Dropout
    from common.nn.members import MemberDense
    from common.nn.metrics.binary import binary_metrics, by_group, groups_in_words
    from common.nn.metrics.pictures import heat_map
    from common.nn.metrics.replies import reply_metrics
    from common.nn.ngrams import NGrams
    from common.nn.noise import normal_noise
    from common.nn.products import Dense, matmul
    from common.nn.recurrent import GRU, LSTM, Stack
    from common.nn.schedules import Trapezoid

__all__ = [
    "GRU",
    "LSTM",
    "NEVER",
    "Buckets",
    "Crosses",
    "Curves",
    "Dense",
    "Dropout",
    "Lookup",
    "MemberDense",
    "NGrams",
    "Ramps",
    "Stack",
    "Trapezoid",
    "binary_metrics",
    "by_group",
    "decoding",
    "groups_in_words",
    "heat_map",
    "matmul",
    "normal_noise",
    "repeats",
    "reply_metrics",
]
__getattr__ = faces.lazily(__name__)
