"""What the launcher's performance report, and --resume, cost a script in throughput.

python -m benchmarks.launcher [ROUNDS]

The same `fit` runs under plain Python and under the launcher, one epoch at a time, in turns. The
small model is the worst case, because the launcher's cost per step is fixed. A second plain run
shows the noise. The median leaves out the checkpoint that --resume writes once a minute.
"""

import json
import statistics
import sys
import tempfile
import time

from benchmarks import contest

SIZES = {"small": (16, 200), "medium": (512, 100)}  # Each layer's units, and the steps in a round.


def fit(size: str) -> None:
    """A contender for `contest.hold`, whose rounds are the epochs of one `fit`."""
    import keras
    import numpy as np

    units, steps = SIZES[size]

    class TakeTurns(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
            if epoch and not sys.stdin.readline():
                sys.exit()
            self.started = time.perf_counter()

        def on_epoch_end(self, epoch: int, logs: object = None) -> None:
            seconds = time.perf_counter() - self.started
            print(json.dumps({"items": steps, "seconds": seconds, "peak_mb": 0}), flush=True)

    layers = [keras.layers.Dense(units, "relu") for _ in range(2)]
    model = keras.Sequential([*layers, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    x = np.random.default_rng(0).normal(size=(64 * steps, 32)).astype("float32")
    model.fit(x, x[:, 0], batch_size=64, epochs=10**6, verbose=0, callbacks=[TakeTurns()])


def main(rounds: int) -> None:
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            ways = {
                "plain": [],
                "launched": ["-m", "common.launch"],
                "plain again": [],
                "with --resume": ["-m", "common.launch", "--resume", f"--model_dir={folder}"],
            }
            script = ["-m", "benchmarks.launcher", "fit", size]
            commands = {name: [sys.executable, *words, *script] for name, words in ways.items()}
            results = contest.hold(commands, rounds)
        for name, result in results.items():
            pairs = zip(result["rates"], results["plain"]["rates"], strict=True)
            low, median, high = statistics.quantiles(ours / plain for ours, plain in pairs)
            print(
                f"{size} model, {name}: {result['rate']:,.0f} steps per second, "
                f"{median:.3f} of plain (quartiles {low:.3f} and {high:.3f})",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["fit"]:
        fit(sys.argv[2])
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 60)
