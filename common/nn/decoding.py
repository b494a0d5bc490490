"""Sampling and beam search, written in graph ops so that they can be exported."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from common.base.backend import Nest, tf

NEVER = -1e9  # The score of a token that must not be chosen.

Integer: TypeAlias = int | tf.Tensor
Real: TypeAlias = float | tf.Tensor
# (tokens so far [beams, time], state [beams, ...]) -> (next scores [beams, vocabulary], state)
Advance = Callable[[tf.Tensor, Nest], tuple[tf.Tensor, Nest]]


class Sampling(NamedTuple):
    """How to sample. `draw` explains the fields."""

    seed: Integer
    temperature: Real
    top_k: Integer = 0
    top_p: Real = 1.0

    def as_numpy(self) -> "Sampling":
        """A `tf.function` is traced again for each new Python number, but not for these."""
        seed, temperature, top_k, top_p = self
        return Sampling(np.int32(seed), np.float32(temperature), np.int32(top_k), np.float32(top_p))


def draw(
    logits: tf.Tensor, seed: Sequence[Integer], temperature: Real, top_k: Integer, top_p: Real
) -> tf.Tensor:
    """Samples one token for each row of `logits`. `seed` is two integers.

    Temperature 0 takes the most likely token. `top_k` keeps the k most likely tokens, or all of
    them if it is 0. `top_p` then keeps the fewest tokens whose probabilities add up to p.
    """
    size = tf.shape(logits)[-1]
    ranked, tokens = tf.math.top_k(logits, tf.where((top_k > 0) & (top_k < size), top_k, size))
    ranked = (ranked - ranked[:, :1]) / tf.maximum(temperature, 1e-6)
    ranked = tf.where(tf.cumsum(tf.nn.softmax(ranked), -1, exclusive=True) <= top_p, ranked, NEVER)
    uniform = tf.random.stateless_uniform(tf.shape(ranked), seed, minval=1e-20, alg="philox")
    gumbel = -tf.math.log(-tf.math.log(uniform)) * tf.sign(temperature)
    return tf.gather(tokens, tf.argmax(ranked + gumbel, -1), batch_dims=1)


def repeats(tokens: tf.Tensor, n: Integer, vocabulary: int) -> tf.Tensor:
    """Marks the next tokens that would repeat an n-gram, [rows, vocabulary]. n=0 marks none."""
    length = tf.shape(tokens)[1]
    context = tf.clip_by_value(n - 1, 0, length)
    starts = tf.range(tf.where(n > 0, length - context, 0))
    earlier = tf.gather(tokens, starts[:, None] + tf.range(context), axis=1)
    same = tf.reduce_all(earlier == tokens[:, None, length - context :], axis=-1)
    followers = tf.gather(tokens, starts + context, axis=1)
    rows = tf.shape(tokens)[0]
    slots = followers + vocabulary * tf.range(rows)[:, None]
    counts = tf.math.unsorted_segment_sum(tf.cast(same, tf.float32), slots, rows * vocabulary)
    return tf.reshape(counts, [rows, vocabulary]) > 0


def beam_search(
    advance: Advance,
    state: Nest,
    start: int,
    end: int,
    max_length: Integer,
    width: Integer,
    length_penalty: Real,
) -> tf.Tensor:
    """Returns the sequence with the best total score, divided by `length ** length_penalty`.

    `state` is tensors with one row each. The result includes neither `start` nor `end`, but `end`
    counts toward the length. A finished hypothesis leaves the beam, so a width of 1 is greedy.
    """

    def extend(
        tokens: tf.Tensor,
        totals: tf.Tensor,
        state: Nest,
        best: tf.Tensor,
        best_score: tf.Tensor,
    ) -> tuple[Nest, ...]:
        scores, state = advance(tokens, state)
        length, size = tf.shape(tokens)[1], tf.shape(scores)[1]
        must_end = (length > max_length) & (tf.range(size) != end)
        flat = tf.reshape(totals[:, None] + tf.where(must_end, 2 * NEVER, scores), [-1])
        totals, picks = tf.math.top_k(flat, tf.minimum(width, tf.size(flat)))
        parents, chosen = picks // size, picks % size

        ended = tf.where(chosen == end, totals, 4 * NEVER)
        score = tf.reduce_max(ended) / tf.cast(length, tf.float32) ** length_penalty
        better = tf.reduce_any(chosen == end) & (score > best_score)
        best = tf.cond(better, lambda: tokens[parents[tf.argmax(ended)], 1:], lambda: best)

        alive = (
            (chosen != end) & (length <= max_length) & (totals >= tf.minimum(NEVER / 2, totals[0]))
        )
        parents, chosen, totals = parents[alive], chosen[alive], totals[alive]
        tokens = tf.concat([tf.gather(tokens, parents), chosen[:, None]], axis=1)
        state = tf.nest.map_structure(lambda part: tf.gather(part, parents), state)
        return tokens, totals, state, best, tf.where(better, score, best_score)

    first = (tf.constant([[start]]), tf.zeros(1), state, tf.zeros(0, tf.int32), -float("inf"))
    vector, matrix = tf.TensorShape([None]), tf.TensorShape([None, None])
    state_shapes = tf.nest.map_structure(lambda part: vector.concatenate(part.shape[1:]), state)
    return tf.while_loop(
        lambda tokens, *_: tf.shape(tokens)[0] > 0,
        extend,
        first,
        shape_invariants=(matrix, vector, state_shapes, vector, tf.TensorShape([])),
    )[3]


def sampling(advance: Advance, seed: Integer, temperature: Real, top_p: Real) -> Advance:
    """Turns a search into sampling, by allowing only one sampled token at each step."""

    def sample(tokens: tf.Tensor, state: Nest) -> tuple[tf.Tensor, Nest]:
        scores, state = advance(tokens, state)
        drawn = draw(scores, [seed, tf.shape(tokens)[1]], temperature, 0, top_p)
        return tf.where(tf.range(tf.shape(scores)[1]) == drawn[:, None], scores, NEVER), state

    return sample
