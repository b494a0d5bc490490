"""The cases of the census migration that the stored runs in tests/fixtures do not cover."""

import json

import numpy as np
import pytest

from common.training import migrations

SAVED = {"model_type": "wide_deep", "curves": True, "folds": 5, "embedding_dim": 8, "dropout": -1.0}
SAVED |= {"learning_rate": 0.003, "batch_size": 256, "train_steps": 0, "train_epochs": 0.0}
SAVED |= {"epochs_between_evals": 0}


def migrated(folder, task, rows, columns=2, **saved):
    numeric = dict.fromkeys(map(str, range(columns)))
    (folder / "assets").mkdir(exist_ok=True)
    schema = {"task": task, "rows": rows, "numeric": numeric, "categorical": {}}
    (folder / "assets/schema.json").write_text(json.dumps(schema))
    return migrations.census.settings(SAVED | saved, folder / "assets")


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (("binary", 20_000), {"train_steps": 1800, "dropout": 0.3, "column_rate_scale": 4.0}),
        (("multiclass", 10_000), {"train_steps": 3000, "dropout": 0.1, "learning_rate": 0.009}),
        (("regression", 10**6), {"train_steps": 19_535, "dropout": 0, "column_rate_scale": 0.3}),
        (
            ("binary", 300, 2000),
            {"train_steps": 300, "embedding_dim": 1, "epochs_between_evals": 5},
        ),
    ],
)
def test_placeholders_become_the_values_that_the_run_used(tmp_path, run, expected):
    assert expected.items() <= migrated(tmp_path, *run).items()


def test_a_finished_run_keeps_its_length(tmp_path):
    (tmp_path / "results.json").write_text('{"step": 450, "finished": true}')
    assert migrated(tmp_path, "binary", 5000)["train_steps"] == 450
    assert migrated(tmp_path, "binary", 5000, train_epochs=3.0)["train_steps"] == 0


@pytest.mark.parametrize("layer", ["wide/sparse_linear", "deep/category_embeddings"])
def test_a_single_lookup_table_goes_to_the_component_that_has_one(layer):
    name = f"model/ensemble/wide_deep/{layer}/lookup/table.0"
    old = {"model/lookup/table.0": np.zeros(1)}
    assert list(migrations.weights(old, lambda values: "" if name in values else "no")) == [name]
