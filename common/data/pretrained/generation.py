"""Generates tokens one at a time from a key-value cache, with one compiled decoding step."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from common.base.backend import Nest, tf
from common.data.pretrained.chat_format import shared_length
from common.data.pretrained.config import LlamaConfig
from common.data.pretrained.settings import TOP_K, GenerationSettings
from common.nn import decoding
from common.nn.llama import Cache

_CHUNK = 64  # A prompt is read in chunks of this many tokens.
_SMALLEST_CACHE = 1024  # Tokens.


class LanguageModel(Protocol):
    """What generation needs from the recipe's model."""

    config: LlamaConfig

    def __call__(
        self, ids: tf.Tensor, positions: tf.Tensor, visible: tf.Tensor, cache: Cache
    ) -> tuple[tf.Tensor, Cache]: ...

    def logits(self, hidden: tf.Tensor) -> tf.Tensor: ...


class _Sampling(NamedTuple):
    """These are NumPy scalars, so that another value does not compile the step again."""

    seed: np.int32
    temperature: np.float32
    top_p: np.float32


def _decoding_step(
    model: LanguageModel,
    vocabulary: int,
    ids: tf.Tensor,
    span: tf.Tensor,
    sampling: _Sampling,
    cache: Cache,
) -> tuple[tf.Tensor, Cache]:
    """Reads the tokens at a span of positions, padded in `ids`, and draws the next token."""
    start, end = span[0], span[1]
    positions = start + tf.range(tf.size(ids))
    visible = tf.range(tf.shape(cache[0][0])[2]) <= positions[:, None]
    hidden, cache = model(ids[None], positions[None], visible[None], cache)
    logits = model.logits(tf.gather(hidden, [end - start - 1]))[:, :vocabulary]
    seed = [sampling.seed, end]
    return decoding.draw(logits, seed, sampling.temperature, TOP_K, sampling.top_p)[0], cache


class TokenGenerator:
    """Continues prompts. The prefix that a prompt shares with the last one is not read again."""

    def __init__(
        self, model: LanguageModel, vocabulary: int, function: Callable[..., Callable[..., Nest]]
    ):
        """`vocabulary` is the tokenizer's size, and `function` is `hardware.function`."""
        self._config = model.config
        step = partial(_decoding_step, model, vocabulary)
        self._step = function(step, keeps_state=True, compiled=True)
        self.clear_cache()

    def clear_cache(self) -> None:
        self._latest: tuple[list[int], Cache] = [], []  # The ids last read, and their cache.

    def tokens(self, prompt: list[int], settings: GenerationSettings) -> Iterator[int]:
        """Yields tokens for as long as the caller asks for them."""
        sampling = _Sampling(
            np.int32(settings.seed), np.float32(settings.temperature), np.float32(settings.top_p)
        )
        ids, latest = prompt, self._latest
        while True:
            token, cache = self._next_token(ids, sampling, *latest)
            latest = self._latest = ids, cache
            yield token
            ids = [*ids, token]

    def _next_token(
        self, ids: list[int], sampling: _Sampling, cached_ids: list[int], cache: Cache
    ) -> tuple[int, Cache]:
        if not cache or cache[0][0].shape[2] < len(ids):
            config = self._config
            size = max(_SMALLEST_CACHE, 1 << (len(ids) - 1).bit_length())  # A power of two.
            zeros = np.zeros((1, config.key_heads, size, config.head_width), np.float32)
            cached_ids, cache = [], [(zeros, zeros)] * config.layers
        first_new = min(shared_length(cached_ids, ids), len(ids) - 1)
        for start in range(first_new, len(ids), _CHUNK):
            chunk = np.array(ids[start : start + _CHUNK], np.int32)
            span = np.array([start, start + len(chunk)], np.int32)
            padded = chunk if len(chunk) == 1 else np.resize(chunk, _CHUNK)  # Only two shapes.
            token, cache = self._step(padded, span, sampling, cache)
        return int(token), cache
