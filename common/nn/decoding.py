"""Choosing tokens from a model's scores, in graph ops, so that the loops can be exported."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from common.base.backend import tf

NEVER = -1e9  # The score of a token that must not be chosen.

Whole: TypeAlias = int | tf.Tensor
Real: TypeAlias = float | tf.Tensor
# (tokens so far [beams, time], state [beams, ...]) -> (next scores [beams, vocabulary], state)
Advance = Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


def draw(
    logits: tf.Tensor, seed: Sequence[Whole], temperature: Real, top_k: Whole, top_p: Real
) -> tf.Tensor:
    """One token for each row of `logits`. `seed` is two integers.

    Temperature 0 takes the likeliest. `top_k` keeps that many tokens (0: all), and `top_p` then
    keeps the fewest whose probabilities add up to it.
    """
    size = tf.shape(logits)[-1]
    ranked, tokens = tf.math.top_k(logits, tf.where((top_k > 0) & (top_k < size), top_k, size))
    ranked = (ranked - ranked[:, :1]) / tf.maximum(temperature, 1e-6)
    ranked = tf.where(tf.cumsum(tf.nn.softmax(ranked), -1, exclusive=True) <= top_p, ranked, NEVER)
    uniform = tf.random.stateless_uniform(tf.shape(ranked), seed, minval=1e-20, alg="philox")
    gumbel = -tf.math.log(-tf.math.log(uniform)) * tf.sign(temperature)
    return tf.gather(tokens, tf.argmax(ranked + gumbel, -1), batch_dims=1)


def repeats(tokens: tf.Tensor, n: Whole, vocabulary: int) -> tf.Tensor:
    """Which next tokens would repeat an n-gram of their row, [rows, vocabulary]. 0 allows all."""
    length = tf.shape(tokens)[1]
    context = tf.clip_by_value(n - 1, 0, length)
    starts = tf.range(tf.where(n > 0, length - context, 0))
    earlier = tf.gather(tokens, starts[:, None] + tf.range(context), axis=1)
    same = tf.reduce_all(earlier == tokens[:, None, length - context :], axis=-1)
    followers = tf.where(same, tf.gather(tokens, starts + context, axis=1), -1)
    return tf.reduce_any(followers[..., None] == tf.range(vocabulary), axis=1)


def beam_search(
    advance: Advance,
    state: tf.Tensor,
    start: int,
    end: int,
    max_length: Whole,
    width: Whole,
    length_penalty: Real,
) -> tf.Tensor:
    """The sequence with the best sum of scores over `length ** length_penalty`.

    `state` has one row. The result has neither `start` nor `end`, though `end` counts in the
    length. A hypothesis that ends gives up its place in the beam, so a width of 1 is greedy.
    """

    def extend(
        tokens: tf.Tensor,
        totals: tf.Tensor,
        state: tf.Tensor,
        best: tf.Tensor,
        best_score: tf.Tensor,
    ) -> tuple[tf.Tensor, ...]:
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
        return tokens, totals, tf.gather(state, parents), best, tf.where(better, score, best_score)

    first = (tf.constant([[start]]), tf.zeros(1), state, tf.zeros(0, tf.int32), -float("inf"))
    shapes: tuple[list[int | None], ...] = (
        [None, None],
        [None],
        [None, *state.shape[1:]],
        [None],
        [],
    )
    return tf.while_loop(
        lambda tokens, *_: tf.shape(tokens)[0] > 0,
        extend,
        first,
        shape_invariants=tuple(map(tf.TensorShape, shapes)),
    )[3]


def sampling(advance: Advance, seed: Whole, temperature: Real, top_p: Real) -> Advance:
    """Leaves one drawn token possible at each step, which turns the search into sampling."""

    def advance_by_chance(tokens: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        scores, state = advance(tokens, state)
        drawn = draw(scores, [seed, tf.shape(tokens)[1]], temperature, 0, top_p)
        return tf.where(tf.range(tf.shape(scores)[1]) == drawn[:, None], scores, NEVER), state

    return advance_by_chance
