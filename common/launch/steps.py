"""Replaces how Keras 3 runs a step, in `fit`, `evaluate`, `predict` and `*_on_batch`."""

import itertools
from collections.abc import Callable, Iterator

from common.base.backend import Nest, keras, tf
from common.launch import internals

Step = Callable[[Nest], Nest]


def take_over(
    is_ours: Callable[[tf.distribute.Strategy], bool], run: Callable[[keras.Model, Step, str], Step]
) -> None:
    """For models whose strategy `is_ours`, `run(model, step, kind)` gives what runs each batch.

    `kind` is "train", "test" or "predict".
    """

    def runner(model: keras.Model, step: Step, kind: str) -> Step:
        return internals.CONVERT_OPTIONALS.of(model)(run(model, step, kind))

    def make_function(original: Callable, model: keras.Model, step: Step) -> Callable:
        if not is_ours(model.distribute_strategy):
            return original(model, step)
        on_batch = runner(model, step, "train" if step == model.train_step else "test")

        def on_iterator(batches: Iterator[Nest]) -> Nest:
            logs = on_batch(next(batches))
            for batch in itertools.islice(batches, model.steps_per_execution - 1):
                logs = on_batch(batch)
            return logs

        return on_iterator

    def make_predict_function(original: Callable, model: keras.Model, force: bool = False) -> None:
        if not is_ours(model.distribute_strategy) or (model.predict_function and not force):
            return original(model, force)
        on_batch = runner(model, model.predict_step, "predict")
        model.predict_function = lambda batches: _joined([on_batch(batch) for batch in batches])

    internals.MAKE_FUNCTION.wrap(make_function)
    internals.MAKE_PREDICT_FUNCTION.wrap(make_predict_function)


def graph_of(step: Step, xla: bool = False) -> tf.types.experimental.PolymorphicFunction:
    """Compiles a step as Keras does."""
    plain = tf.autograph.experimental.do_not_convert(lambda batch: step(batch))
    return tf.function(plain, reduce_retracing=True, jit_compile=xla)


def _joined(outputs: list[Nest]) -> Nest:
    """The rows of several batches' predictions, as one batch."""
    if len(outputs) == 1:
        return outputs[0]
    return keras.tree.map_structure(lambda *parts: internals.CONCAT.get()(list(parts)), *outputs)
