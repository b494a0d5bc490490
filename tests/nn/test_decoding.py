import itertools

import numpy as np
import pytest
from hypothesis import given, strategies as st

from common.base.backend import tf
from common.nn import decoding

SIZE, START, END, LONGEST = 4, 0, 1, 3


def tiny_model(seed):
    """Its state is a hash of the whole history, so a search that mixes up states goes wrong."""
    table = tf.nn.log_softmax(np.random.default_rng(seed).normal(size=(997, SIZE)).astype("f"))

    def advance(tokens, state):
        state = (state * 31 + tokens[:, -1:] + 1) % 997
        return tf.gather(table, state[:, 0]), state

    return advance


def score(advance, tokens, penalty):
    total, state = 0.0, tf.zeros([1, 1], tf.int32)
    for before, token in itertools.pairwise([START, *tokens, END]):
        scores, state = advance(tf.constant([[before]]), state)
        total += float(scores[0, token])
    return total / (len(tokens) + 1) ** penalty


def search(advance, width, penalty=0.0):
    state = tf.zeros([1, 1], tf.int32)
    return tuple(decoding.beam_search(advance, state, START, END, LONGEST, width, penalty).numpy())


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("seed", range(4))
def test_a_wide_beam_equals_exhaustive_search(seed, penalty):
    advance = tiny_model(seed)
    everything = (s for n in range(LONGEST + 1) for s in itertools.product((0, 2, 3), repeat=n))
    best = max(everything, key=lambda tokens: score(advance, tokens, penalty))
    assert search(advance, SIZE ** (LONGEST + 1), penalty) == best


@pytest.mark.parametrize("seed", range(4))
def test_a_beam_of_one_is_greedy(seed):
    advance, said, state = tiny_model(seed), [START], tf.zeros([1, 1], tf.int32)
    while len(said) <= LONGEST:
        scores, state = advance(tf.constant([said]), state)
        if (token := int(np.argmax(scores))) == END:
            break
        said.append(token)
    assert search(advance, 1) == tuple(said[1:])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "expected"),
    [
        (1.0, 0, 1.0, [0.1, 0.4, 0.2, 0.3]),
        (0.5, 0, 1.0, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (0.0, 0, 1.0, [0, 1, 0, 0]),
        (1.0, 2, 1.0, [0, 4 / 7, 0, 3 / 7]),
        (1.0, 99, 0.8, [0, 4 / 9, 2 / 9, 3 / 9]),
        (1.0, 0, 0.0, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_filtered_distribution(temperature, top_k, top_p, expected):
    logits = tf.math.log([[0.1, 0.4, 0.2, 0.3]] * 20_000)
    shares = (
        np.bincount(decoding.draw(logits, [1, 2], temperature, top_k, top_p), minlength=4) / 2e4
    )
    np.testing.assert_allclose(shares, expected, atol=0.015)
    assert list(shares == 0) == [share == 0 for share in expected]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=8), st.integers(0, 4))
def test_repeats_bans_just_the_tokens_that_repeat_an_ngram(said, n):
    seen = {tuple(said[i : i + n]) for i in range(len(said) - n + 1)}
    expected = [n > 0 and (*said, token)[-n:] in seen for token in range(3)]
    assert decoding.repeats(tf.constant([said]), n, 3).numpy()[0].tolist() == expected
