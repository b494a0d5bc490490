"""Retired functions and methods, with the signatures they were released with. New code uses none.

`_moved.py` leads here: to a class for a module of common, and to `of_NAME` for a recipe.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from common import devices
from common.base import command
from common.base.backend import Nest, keras, tf
from common.base.flags import Values
from common.base.settings.run import RunSettings
from common.training import results as results_file
from common.training.recipe import Recipe
from common.training.run import Run

S = TypeVar("S", bound=RunSettings)
H = TypeVar("H")


class cli:
    @staticmethod
    def main(
        cls: type[S],
        modes: Mapping[str, Callable[[S, H, Run], object]],
        presets: Mapping[str, Values] | None = None,
        connect: Callable[[S], object] = devices.connect,
    ) -> None:
        recipe = Recipe(cls, modes, presets, connect=connect, name=command.name())
        recipe.about = sys.modules["__main__"].__doc__ or ""
        recipe.main()


def _begin(self: Run) -> None:
    self.manifest.write()


def _conclude(self: Run, results: Mapping[str, object], sample: str, then: str) -> None:
    results_file.write(self.folder, results, self._hardware.names)
    if self._hardware.hosts.is_chief:
        results_file.show(self.folder, sample, then)
    self._is_finished = True


Run.begin, Run.conclude = _begin, _conclude  # type: ignore[attr-defined]


@functools.cache
def of_template() -> dict[str, object]:
    from recipes import template

    def losses(model: keras.Model, batch: Nest, training: bool = False) -> tuple[tf.Tensor, ...]:
        return tuple(template.scores(model, batch, training).values())

    def scorer(model: keras.Model, hardware: devices.Hardware) -> Callable[[Nest], object]:
        return functools.partial(hardware.evaluate, functools.partial(template.scores, model))

    return {"losses": losses, "scorer": scorer}


@functools.cache
def of_census() -> dict[str, object]:
    from common.data import Label, Numeric, Table
    from common.training import scorecard
    from recipes import census

    def bucket(values: tf.Tensor, boundaries: list[float]) -> tf.Tensor:
        reached = values[:, None] >= tf.constant([-np.inf, *boundaries])
        return tf.reduce_sum(tf.cast(reached, tf.int32), axis=1)

    def ramps(values: tf.Tensor, column: Numeric) -> tf.Tensor:
        knots, missing = np.array(column.knots, np.float32), tf.math.is_nan(values)[:, None]
        across = tf.clip_by_value((values[:, None] - knots[:-1]) / np.diff(knots), 0.0, 1.0)
        centred = tf.where(missing, 0.0, across - np.array(column.means, np.float32))
        return tf.concat([centred, tf.cast(missing, tf.float32)], axis=1)

    def crossed(parts: list[tf.Tensor]) -> tf.Tensor:
        hashed = tf.zeros_like(parts[0])
        for part in parts:
            hashed = (hashed * 131 + part) % census.CROSS_BUCKETS
        return hashed

    def predictor(model: census.WideDeep, hardware: devices.Hardware) -> Callable[..., np.ndarray]:
        return functools.partial(census.answers, model, hardware)

    def assess(
        table: Table, labels: np.ndarray, scores: np.ndarray, settings: census.Settings
    ) -> dict[str, object]:
        label = Label(settings.label, "", "")
        groups = scorecard.of_groups(label, table, labels, scores, settings.group_columns)
        return scorecard.with_groups(label, labels, scores, groups)

    class Wide(census.WideHalf):
        """It gives one logit a row."""

        def call(self, numbers: Nest, categories: Nest, training: bool = False) -> tf.Tensor:
            return tf.reduce_mean(super().call(numbers, categories, training), axis=[1, 2])

    class Deep(census.DeepHalf):
        def call(self, numbers: Nest, categories: Nest, training: bool = False) -> tf.Tensor:
            return tf.reduce_mean(super().call(numbers, categories, training), axis=[1, 2])

    retired = (bucket, ramps, crossed, predictor, assess, Wide, Deep)
    return {each.__name__: each for each in retired}


@functools.cache
def of_chatbot() -> dict[str, object]:
    from recipes import chatbot

    return {"surprise": chatbot.reply_loss}


@functools.cache
def of_shakespeare() -> dict[str, object]:
    from common.data import Characters
    from recipes import shakespeare

    class CharRNN(shakespeare.CharModel):
        """Its state is one array: that of the recurrent layers, then the last ids."""

        def __init__(self, vocabulary_size: int, settings: shakespeare.Settings):
            super().__init__(vocabulary_size, settings)
            self.autocast = False  # Half precision would round those ids.
            self.head.dtype_policy = "float32"

        def blank_state(self, rows: int) -> Nest:
            return np.concatenate(super().blank_state(rows), axis=1, dtype=np.float32)

        def call(self, ids: tf.Tensor, state: Nest, training: bool = False) -> Nest:
            recurrent, recent = tf.split(state, [self.rnn.state_size, self.recent], axis=1)
            unpacked = shakespeare.State(recurrent, tf.cast(recent, tf.int64))
            logits, after = super().call(ids, unpacked, training)
            return logits, tf.concat([tf.cast(part, tf.float32) for part in after], axis=1)

    def surprise(model: CharRNN, windows: tf.Tensor, state: Nest, training: bool = False) -> Nest:
        loss = shakespeare.window_loss(model, windows, state, training)
        return loss.values, loss.state

    def scorer(
        model: CharRNN, characters: Characters, hardware: devices.Hardware
    ) -> Callable[[str], dict[str, float]]:
        return functools.partial(shakespeare.score, model, characters, hardware)

    def write(
        model: CharRNN, context: Nest, first: int, last: int, seed: int, *style: tf.Tensor
    ) -> Nest:
        whole_style = shakespeare.Style(seed, *style)
        context = shakespeare.Context(*context)
        return shakespeare.draw_characters(model, context, first, last, whole_style)

    def load(settings: shakespeare.Settings, run: Run) -> tuple[CharRNN, Characters]:
        characters = run.asset(shakespeare.VOCABULARY, parse=Characters)
        model = CharRNN(len(characters), settings)
        run.restore(model)
        return model, characters

    return {each.__name__: each for each in (CharRNN, surprise, scorer, write, load)}
