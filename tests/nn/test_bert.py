"""The encoder, and the nearest examples. `make test-transformers` checks the vectors' values."""

import numpy as np
import pytest

from common.base.errors import UserError
from common.data import SentenceEncoder
from common.data.classification.batches import padded
from common.nn.bert import Bert, in_pieces
from common.nn.neighbours import NearestExamples
from tests.support import tiny_bert

ROOM = tiny_bert.WINDOW - 2


def opened(folder):
    return SentenceEncoder(str(folder), SentenceEncoder.identify(str(folder)))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return opened(tiny_bert.write(tmp_path_factory.mktemp("bert")))


def test_every_token_is_in_one_piece_and_the_pieces_are_even(base):
    texts = [np.arange(5, 5 + length) for length in range(4 * ROOM)]
    batch = padded(texts, range(len(texts)), 4 * ROOM)
    ids, is_token = map(np.array, in_pieces(batch, base.config))
    for text, rows, masks in zip(texts, ids, is_token, strict=True):
        pieces = [row[mask] for row, mask in zip(rows, masks, strict=True) if mask.any()]
        assert len(pieces) == max(-(-len(text) // ROOM), 1)
        assert all((piece[0], piece[-1]) == (2, 3) for piece in pieces)
        assert np.concatenate([piece[1:-1] for piece in pieces]).tolist() == text.tolist()
        assert np.ptp([len(piece) for piece in pieces]) < len(pieces)


def test_a_vector_depends_on_all_of_its_text_and_on_nothing_else(base):
    encoder, start = Bert(base.config, base.read, False), "please help " * ROOM
    ids = base.tokenize(["my parcel", start + "refund", start + "locked"])
    together = encoder(padded(ids, range(3), 3 * ROOM)).numpy()
    for text, vector in zip(ids, together, strict=True):
        np.testing.assert_allclose(encoder(text[None])[0], vector, atol=1e-6)
    assert np.abs(together[1] - together[2]).max() > 0.01


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mpnet"}, "model_type=mpnet"),
        ({"hidden_act": "relu"}, "hidden_act=relu"),
        ({"pooling": "max_tokens"}, "max_tokens pooling"),
        ({"vocab_size": 20}, "does not fit its weights"),
    ],
)
def test_an_encoder_that_would_be_computed_wrongly_is_refused(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        opened(tiny_bert.write(tmp_path, **change))


def test_a_text_past_the_limit_is_refused(base):
    with pytest.raises(UserError, match="has 40,000 tokens"):
        base.tokenize(["help " * 40_000])


def test_a_vector_far_from_every_example_gets_little_probability():
    axes = np.eye(4, dtype=np.float32)
    nearest = NearestExamples(axes[:3], np.arange(3), 3)
    nearest.radius = 0.5
    found = nearest.probabilities(np.zeros((4, 3), np.float32), nearest.distances(axes)).numpy()
    assert found.diagonal().min() > 0.99
    assert found[3].sum() < 0.15


def test_an_example_that_is_left_out_is_not_its_own_neighbour():
    vectors = np.float32([[1, 0], [0.6, 0.8], [0, 1]])
    nearest = NearestExamples(vectors, np.int32([0, 0, 1]), 2)
    distances = nearest.distances(vectors, np.arange(3))
    np.testing.assert_allclose(distances[:2], [[0.4, 1], [0.4, 0.2]], atol=1e-6)
    assert nearest.probabilities(np.float32([[0, 9]] * 3), distances)[2, 1] == 0
