"""What the launcher's performance report, and --resume, cost a script in throughput.

python -m benchmarks.launcher [ROUNDS]

The same `fit` runs under plain Python and under the launcher, in turns. The small model is the
worst case, because the launcher's cost per step is fixed.
"""

import statistics
import sys
import tempfile

from benchmarks import contest

WIDTHS = {"small": (16, 1000), "medium": (512, 200)}  # Each layer's units, and steps in a round.


def fit(size: str) -> contest.Round:
    import keras
    import numpy as np

    units, steps = WIDTHS[size]
    layers = [keras.layers.Dense(units, "relu") for _ in range(2)]
    model = keras.Sequential([*layers, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    x = np.random.default_rng(0).normal(size=(64 * steps, 32)).astype("float32")

    def work() -> float:
        model.fit(x, x[:, 0], batch_size=64, verbose=0)
        return steps

    return work


def main(rounds: int) -> None:
    for size in WIDTHS:
        with tempfile.TemporaryDirectory() as folder:
            launcher = ["-m", "common.launch", "--gpus=0"]
            ways = {
                "plain": [],
                "launched": launcher,
                "with --resume": [*launcher, "--resume", f"--model_dir={folder}"],
            }
            script = ["-m", "benchmarks.launcher", "fit", size]
            commands = {name: [sys.executable, *words, *script] for name, words in ways.items()}
            results = contest.hold(commands, rounds)
        for name, result in results.items():
            pairs = zip(result["rates"], results["plain"]["rates"], strict=True)
            ratios = [ours / plain for ours, plain in pairs]
            print(
                f"{size} model, {name}: {result['rate']:,.0f} steps per second, "
                f"{statistics.median(ratios):.3f} of plain ({min(ratios):.3f} to {max(ratios):.3f})"
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["fit"]:
        contest.compete({"fit": fit})
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 15)
