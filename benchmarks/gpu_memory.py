"""The peak GPU memory of fine-tuning, as TensorFlow's allocator counts it over two steps.

    python -m benchmarks.gpu_memory [CASE ...]
    python -m tests.support.standin -m benchmarks.gpu_memory [CASE ...]    without a GPU

The large model has the shape of SmolLM2-1.7B. Its weights are zeros, so it needs no download.
"""

import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks import whole_runs, workloads
from common import Run, tf
from common.base.backend import Nest
from common.data import Pretrained
from common.data.pretrained import config, weights
from recipes import finetune

LARGE = {
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24},
    **{"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 64},
}
CASES = {
    "135M-256": ("--batch_size=2", "--max_length=256"),
    "135M-2048": ("--batch_size=2", "--max_length=2048"),
    "1.7B-2048": ("--batch_size=2", "--max_length=2048"),
    "preset-1024": ("--preset=gpu", "--max_length=1024"),
    "preset-4096": ("--preset=gpu", "--max_length=4096"),
}


def write_large_model(small: Path, folder: Path) -> Path:
    shutil.copytree(small, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    stored = json.loads((small / "config.json").read_text()) | LARGE
    (folder / "config.json").write_text(json.dumps(stored))
    header, end = {}, 0
    for name, shape in weights.stored_shapes(config.parse(stored, "large")).items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return folder


def train_two_steps() -> None:
    """Runs the recipe with this process's flags, and prints the peak in GB."""
    batches = Run.batches

    def two_batches(*arguments: Nest, **options: Nest) -> Iterator[Nest]:
        for step, batch in enumerate(batches(*arguments, **options)):
            if step == 2:
                print(tf.config.experimental.get_memory_info("GPU:0")["peak"] / 1e9, flush=True)
                os._exit(0)
            yield batch

    with mock.patch.object(Run, "batches", two_batches):
        finetune.recipe.main()


def main() -> None:
    name, report = workloads.PRETRAINED, {}
    small = Pretrained(name, Pretrained.identify(name)).folder
    with tempfile.TemporaryDirectory() as scratch:
        large = write_large_model(small, Path(scratch, "large"))
        for case in whole_runs.chosen(",".join(sys.argv[1:]), CASES):
            model = small if case.startswith("135M") else large
            flags = f"--pretrained={model}", f"--model_dir={scratch}/{case}", *CASES[case]
            data = "--data=data/samples/faq.csv", "--reword=0"
            run = whole_runs.timed(sys.executable, "-m", "benchmarks.gpu_memory", *flags, *data)
            report[case] = float(run["out"])
            print(f"{case:14}{report[case]:.2f} GB", flush=True)
    whole_runs.save("gpu_memory", report)


if __name__ == "__main__":
    train_two_steps() if sys.argv[1:] and sys.argv[1].startswith("--") else main()
