"""How much longer a script's first step takes on two devices, and how much of that is the check."""

import json
import sys
import time
from unittest import mock

from benchmarks import whole_runs

MODELS = ("dense", "transformer", "mobilenet")


def first_step(name: str) -> dict[str, float]:
    """This runs under the launcher."""
    import keras
    import numpy as np
    from keras import layers

    from common.launch import sharing

    inputs = x = keras.Input([32, 32, 3] if name == "mobilenet" else [16, 32])
    if name == "mobilenet":
        x = keras.applications.MobileNet((32, 32, 3), include_top=False, weights=None)(x)
    else:
        for _ in range(2):
            if name == "transformer":
                x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 16)(x, x))
            x = layers.Dense(32, "gelu")(x)
    model = keras.Model(inputs, layers.Dense(1)(layers.Flatten()(x)))
    model.compile("adam", "mse")
    batch = np.random.default_rng(0).normal(size=(8, *inputs.shape[1:])).astype("float32")
    seconds, compare = {"check": 0.0}, sharing.compare_on_few_rows

    def timed_compare(*arguments: object) -> str:
        started = time.perf_counter()
        difference = compare(*arguments)  # type: ignore[arg-type]
        seconds["check"] += time.perf_counter() - started
        if difference:
            raise SystemExit(f"The check of {name} failed: {difference}.")
        return difference

    with mock.patch.object(sharing, "compare_on_few_rows", timed_compare):
        started = time.perf_counter()
        model.train_on_batch(batch, np.ones([8, 1], "float32"))
    return seconds | {"first_step": time.perf_counter() - started}


def main() -> None:
    report = {}
    for name in MODELS:
        launch = (sys.executable, "-m", "common.launch")
        one, two = (
            json.loads(whole_runs.timed(*launch, flag, "-m", "benchmarks.sharing", name)["out"])
            for flag in ("--gpus=0", "--cpu_replicas=2")
        )
        report[name] = {"one_device": one["first_step"], "two_devices": two}
        print(
            f"{name}: {one['first_step']:.1f} s on one device, and {two['first_step']:.1f} s on "
            f"two, of which the check takes {two['check']:.1f} s.",
            flush=True,
        )
    whole_runs.save("sharing", report)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(first_step(sys.argv[1])))
    else:
        main()
