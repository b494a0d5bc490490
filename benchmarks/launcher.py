"""What the launcher's performance report costs a script in throughput.

python -m common.launch -m benchmarks.launcher [ROUNDS]

Short calls of `fit` take turns in one process: the launcher's `fit`, which is measured, and Keras's
own, twice. The second of those shows the noise. Separate processes differ too much for this.
"""

import inspect
import statistics
import sys
import time
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

UNITS = {"small": 16, "medium": 512}  # The launcher's cost per step is fixed, so small is worst.
STEPS = 12  # In each call of `fit`. The first two start the pipeline, and are not timed.


class Stopwatch(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self.times.append(time.perf_counter())


def seconds(fit: Callable, model: keras.Model, batches: tf.data.Dataset) -> float:
    stopwatch = Stopwatch()
    fit(model, batches, verbose=0, shuffle=False, callbacks=[stopwatch])
    return stopwatch.times[-1] - stopwatch.times[1]


def main(rounds: int) -> None:
    unmeasured = inspect.unwrap(keras.Model.fit)
    if unmeasured is keras.Model.fit or "common.launch" not in sys.modules:
        raise SystemExit("Run this as: python -m common.launch -m benchmarks.launcher")
    ways = {"unmeasured": unmeasured, "measured": keras.Model.fit, "unmeasured again": unmeasured}
    random = np.random.default_rng(0)
    x = random.normal(size=(64 * STEPS, 32)).astype("float32")
    batches = tf.data.Dataset.from_tensor_slices((x, x[:, 0])).batch(64).prefetch(2)
    for size, units in UNITS.items():
        layers = [keras.layers.Dense(units, "relu") for _ in range(2)]
        model = keras.Sequential([*layers, keras.layers.Dense(1)])
        model.compile("adam", "mse")
        times: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(rounds):
            for name in random.permutation(list(ways)):
                times[name].append(seconds(ways[name], model, batches))
        for name, each in times.items():
            ratios = np.divide(times["unmeasured"], each)
            medians = np.median(random.choice(ratios, (1000, rounds)), axis=1)  # A bootstrap.
            low, high = np.quantile(medians, [0.025, 0.975])
            print(
                f"{size} model, {name}: {(STEPS - 2) / statistics.median(each):,.0f} steps per "
                f"second, ratio {np.median(ratios):.3f} (95% interval {low:.3f} to {high:.3f})",
                flush=True,
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 400)
