"""What the stored runs in tests/fixtures do not cover: several layers, and --ngram=1."""

import numpy as np

from common.training import migrations
from common.training.migrations import chatbot


def test_a_stored_run_without_ngrams_has_no_repeat_search(tmp_path):
    def lookback(ngram):
        saved = {"ngram": ngram, "lookback": 1024}
        return migrations.settings("shakespeare", saved, tmp_path)["lookback"]

    assert (lookback(1), lookback(3)) == (0, 1024)


def test_the_first_half_of_the_recurrent_layers_is_the_encoder():
    path = "stack/gru/gru/gru_cell/recurrent_kernel"
    (renamed,) = chatbot.weights({f"model/seq2_seq/{path}.{i}": np.array(i) for i in range(4)})
    assert renamed == {
        f"model/seq2_seq/encoder/{path}.0": 0,
        f"model/seq2_seq/encoder/{path}.1": 1,
        f"model/seq2_seq/decoder/{path}.0": 2,
        f"model/seq2_seq/decoder/{path}.1": 3,
    }
