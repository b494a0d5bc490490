"""Saves the recipes' own batches and features as arrays, which any contender can read.

python -m benchmarks.inputs FOLDER
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from common.data import EncodedPairs, labelled
from common.data.dialogues.loading import load_pairs
from common.data.dialogues.subwords import Subwords
from common.data.tables.inference import infer_schema
from common.data.tables.loading import load_tables
from recipes import census, chatbot


def save_pairs(path: Path) -> None:
    """Forty batches as training draws them, which is enough to hold every shape."""
    settings = chatbot.Settings()
    pairs = load_pairs(settings).train
    subwords = Subwords(Subwords.learn([reply for _, reply in pairs], workloads.SUBWORDS))
    batch_at, _ = EncodedPairs(pairs, subwords).batches(32, settings.batch_size, settings.seed)
    np.savez(path, *(array for step in range(40) for array in batch_at(step)))


def save_adult(path: Path) -> None:
    settings = census.Settings()
    tables = load_tables(settings)
    schema = infer_schema(tables.train, settings)
    arrays: dict[str, Any] = {
        "categorical": len(schema.numeric) + np.arange(len(schema.categorical))
    }
    for split, table in (("train", tables.train), ("test", tables.test)):
        _, features, arrays[f"{split}_labels"] = labelled(table, schema)
        arrays[split] = np.hstack(features)
    np.savez(path, **arrays)


if __name__ == "__main__":
    save_pairs(Path(sys.argv[1], "pairs.npz"))
    save_adult(Path(sys.argv[1], "adult.npz"))
