"""What several test files need."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "data/samples"

# Each recipe at a size that trains in a moment, on data that is always there.
TINY = {
    "shakespeare": [
        *(f"--data={SAMPLES}/fables.txt", "--rnn_units=16", "--embedding_dim=8"),
        *("--seq_length=12", "--batch_size=8", "--length=20"),
    ],
    "chatbot": [
        *(f"--data={SAMPLES}/dialogues.tsv", "--rnn_units=16", "--embedding_dim=8"),
        *("--vocab_size=320", "--max_length=24", "--batch_size=8", "--beam_width=2"),
        *("--dropout=0.1", "--hold_out=always"),
    ],
    "census": [
        *(f"--data={SAMPLES}/orders.csv", "--label=returned"),
        *("--hidden_units=8", "--batch_size=8", "--epochs_between_evals=1"),
    ],
    "template": ["--data=builtin", "--filters=8", "--max_bytes=16", "--batch_size=8"],
}
for flags in TINY.values():  # So that runs with and without XLA compare, on any processor.
    flags.append("--precision=float32")
VARIABLES = ("model", "optimizer", "step")  # A checkpoint's groups of them.


def python(*arguments, **options):
    options = {"capture_output": True, "text": True, "timeout": 180, **options}
    return subprocess.run([sys.executable, *map(str, arguments)], check=False, **options)


def results(folder):
    return json.loads((folder / "results.json").read_text())


def checkpoints(folder):
    return sorted(folder.glob("checkpoints/step-*.npz"))


def newest_values(folder):
    with np.load(checkpoints(folder)[-1]) as archive:
        return {name: archive[name] for name in archive if name.startswith(VARIABLES)}


def assert_same_values(folder, other):
    ours, theirs = newest_values(folder), newest_values(other)
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_array_equal(ours[name], theirs[name], err_msg=name)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def assert_same_losses(folder, other):
    for split in ("train", "validation", "test"):
        assert abs(results(folder)[split]["loss"] - results(other)[split]["loss"]) < 1e-4


def read_until(stream, text):
    """What a process writes, up to the first line that holds `text`."""
    seen = ""
    for line in stream:
        seen += line
        if text in line:
            return seen
    raise AssertionError(f"{text!r} never came:\n{seen}")
