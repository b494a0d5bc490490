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
from common.nn.llama import KeysValues

_CHUNK = 64  # A prompt is read in chunks of this many tokens.
_SMALLEST_CACHE = 1024  # Tokens.


class LanguageModel(Protocol):
    """What generation needs from the recipe's model."""

    config: LlamaConfig

    def __call__(
        self, ids: tf.Tensor, positions: tf.Tensor, owners: tf.Tensor, cache: KeysValues
    ) -> tuple[tf.Tensor, KeysValues]: ...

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
    cache: KeysValues,
) -> tuple[tf.Tensor, KeysValues]:
    """Reads the tokens at a span of positions, padded in `ids`, and draws the next token."""
    start, end = span[0], span[1]
    positions = start + tf.range(tf.size(ids))
    hidden, cache = model(ids[None], positions[None], tf.zeros_like(ids)[None], cache)
    logits = model.logits(tf.gather(hidden, [end - start - 1]))[:, :vocabulary]
    seed = [sampling.seed, end]
    return decoding.draw(logits, seed, sampling.temperature, TOP_K, sampling.top_p)[0], cache


def _resized(cache: KeysValues, size: tf.Tensor) -> tuple[None, Nest]:
    padding = [[0, 0], [0, 0], [0, 0], [0, tf.maximum(size - tf.shape(cache[0])[3], 0)], [0, 0]]
    return None, tuple(tf.pad(each[:, :, :, :size], padding) for each in cache)


def _cache_size(tokens: int) -> int:
    return max(_SMALLEST_CACHE, 1 << (tokens - 1).bit_length())  # A power of two.


class TokenGenerator:
    """Continues prompts. The prefix that a prompt shares with the last one is not read again."""

    def __init__(
        self, model: LanguageModel, vocabulary: int, function: Callable[..., Callable[..., Nest]]
    ):
        """`vocabulary` is the tokenizer's size, and `function` is `hardware.function`."""
        self._config = model.config
        step = partial(_decoding_step, model, vocabulary)
        self._step = function(step, keeps_state=True, compiled=True)
        self._resized = function(_resized, keeps_state=True, compiled=False)
        self._compiled_sizes: set[int] = set()
        self.clear_cache()

    def clear_cache(self) -> None:
        config = self._config
        zeros = np.zeros((config.layers, 1, config.key_heads, 1, config.head_width), np.float32)
        self._latest: tuple[list[int], KeysValues] = [], (zeros, zeros)  # The ids in the cache.

    def tokens(self, prompt: list[int], settings: GenerationSettings) -> Iterator[int | None]:
        """Yields tokens for as long as the caller asks for them.

        Between the chunks of a long prompt it yields None, so that the caller can stop.
        """
        sampling = _Sampling(
            np.int32(settings.seed), np.float32(settings.temperature), np.float32(settings.top_p)
        )
        ids, (cached_ids, cache) = prompt, self._latest
        start = min(shared_length(cached_ids, ids), len(ids) - 1)
        # The cache may have to double during the reply, which must not wait for the compiler.
        size, longest = _cache_size(len(ids)), len(ids) + settings.max_tokens
        larger = _cache_size(min(longest, 2 * size, self._config.positions))
        for each in sorted({size, larger} - self._compiled_sizes):
            self._read([0], 0, sampling, cache, each)
            self._compiled_sizes.add(each)
            yield None
        while True:
            chunk = ids[start : start + _CHUNK]
            token, cache = self._read(chunk, start, sampling, cache, _cache_size(len(ids)))
            start += len(chunk)
            self._latest = ids[:start], cache
            if start < len(ids):
                yield None
            else:
                yield token
                ids = [*ids, token]

    def _read(
        self, chunk: list[int], start: int, sampling: _Sampling, cache: KeysValues, size: int
    ) -> tuple[int, KeysValues]:
        if cache[0].shape[3] != size:
            _, cache = self._resized(cache, np.int32(size))
        padded = np.resize(np.array(chunk, np.int32), 1 if len(chunk) == 1 else _CHUNK)
        span = np.array([start, start + len(chunk)], np.int32)
        token, cache = self._step(padded, span, sampling, cache)
        return int(token), cache
