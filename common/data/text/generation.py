"""Generates text from a character model, in Python or in an exported SavedModel."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from common.base import console
from common.base.backend import Nest, keras, tf
from common.data.text.characters import UNKNOWN, Characters
from common.nn.decoding import NEVER, Sampling, draw

Function = Callable[..., Nest]

_CHUNK = 100  # The number of characters that `TextGenerator.stream` yields at a time.


class _Context(NamedTuple):
    logits: tf.Tensor  # For the next character, [1, vocabulary].
    state: Nest


class TextGenerator:
    """Continues a prompt by sampling one character at a time, and feeding it back to the model.

    `model(ids, state)` returns the logits and the next state, and `model.initial_state(rows)`
    returns the first state. `to_graph` is `hardware.function`.
    """

    def __init__(
        self, model: keras.Model, characters: Characters, to_graph: Callable[[Function], Function]
    ):
        self._characters = characters
        self._read = to_graph(partial(_read, model))
        self._sample = to_graph(partial(_sample, model))

    def stream(self, prompt: str, length: int, sampling: Sampling) -> Iterator[str]:
        """Yields the prompt, and then `length` more characters, a few words at a time."""
        ids = self._characters.encode(prompt)
        if unknown := sorted({prompt[i] for i in np.flatnonzero(ids == UNKNOWN)}):
            console.warn(f"the model has never seen {''.join(unknown)!r}, and skips them.")
        known = np.insert(ids[ids != UNKNOWN], 0, self._characters.start)
        context = self._read(known.astype(np.int32))
        yield prompt
        for start in range(0, length, _CHUNK):
            span = np.int32(start), np.int32(min(start + _CHUNK, length))
            sampled, context = self._sample(context, *span, sampling.as_numpy())
            yield self._characters.decode(sampled)


def text_signatures(
    model: keras.Model, characters: Characters, default_length: int, defaults: Sampling
) -> dict[str, Function]:
    """Returns the functions for `export.save`. They generate the same text as `TextGenerator`."""
    text, integer, real = (tf.TensorSpec([], type_) for type_ in (tf.string, tf.int32, tf.float32))

    @tf.function(input_signature=[text, integer, integer, real, integer, real], autograph=False)
    def generate(
        prompt: tf.Tensor,
        length: tf.Tensor = default_length,
        seed: tf.Tensor = defaults.seed,
        temperature: tf.Tensor = defaults.temperature,
        top_k: tf.Tensor = defaults.top_k,
        top_p: tf.Tensor = defaults.top_p,
    ) -> dict[str, tf.Tensor]:
        points = tf.strings.unicode_decode(prompt, "UTF-8")
        matches = points[:, None] == characters.points[1:]  # [prompt, vocabulary - 1]
        known = tf.cast(tf.where(matches)[:, 1] + 1, tf.int32)
        context = _read(model, tf.concat([[characters.start], known], 0))
        sampled, _ = _sample(model, context, 0, length, Sampling(seed, temperature, top_k, top_p))
        written = tf.strings.unicode_encode(tf.gather(characters.points, sampled), "UTF-8")
        return {"text": prompt + written}

    # A serving signature cannot have default values, so this one takes only the prompt.
    serve = tf.function(lambda prompt: generate(prompt), input_signature=[text], autograph=False)
    return {"serve": serve, "generate": generate}


def _read(model: keras.Model, ids: tf.Tensor) -> _Context:
    logits, state = model(ids[None], tf.nest.map_structure(tf.constant, model.initial_state(1)))
    return _Context(logits[:, -1], state)


def _sample(
    model: keras.Model, context: _Context, start: tf.Tensor, stop: tf.Tensor, sampling: Sampling
) -> tuple[tf.Tensor, _Context]:
    """Samples the ids at positions `start` to `stop`. The position is part of the random seed."""
    seed, temperature, top_k, top_p = sampling
    never_unknown = tf.one_hot(UNKNOWN, context.logits.shape[1], NEVER, 0.0)

    def sample_one(
        i: tf.Tensor, context: _Context, sampled: tf.TensorArray
    ) -> tuple[tf.Tensor, _Context, tf.TensorArray]:
        id_ = draw(context.logits + never_unknown, [seed, i], temperature, top_k, top_p)
        logits, state = model(id_[:, None], context.state)
        return i + 1, _Context(logits[:, 0], state), sampled.write(i - start, id_[0])

    sampled = tf.TensorArray(tf.int32, stop - start, element_shape=[])
    first = (start, context, sampled)
    _, context, sampled = tf.while_loop(lambda i, *_: i < stop, sample_one, first)
    return sampled.stack(), context
