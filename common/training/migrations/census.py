"""What has changed for stored runs of the census recipe.

Formats 1 and 2 stored placeholders for the automatic defaults, and the recipe worked out the
values each time. The rules of that time are frozen here. Never change them.
"""

import json
import math
from pathlib import Path

from common.base.flags import Value
from common.training.migrations.renaming import Weights, renamed

FORMER_FLAGS: dict[str, Value] = {"curves": False, "members": 1, "folds": 0}
FORMER_FLAGS |= {"numeric_embeddings": True, "cross_buckets": 1009, "cross_rate_scale": 0.2}

_WIDE, _DEEP = "model/ensemble/wide_deep/wide", "model/ensemble/wide_deep/deep"


def settings(saved: dict[str, Value], assets: Path) -> dict[str, Value]:
    try:
        schema = json.loads((assets / "schema.json").read_bytes())
        columns = len(schema["numeric"]) + len(schema["categorical"])
    except (OSError, ValueError, LookupError, TypeError):  # Reading the asset reports the damage.
        return saved
    task, rows = schema.get("task", "binary"), schema.get("rows", 0)
    numbers = {name: value for name, value in saved.items() if isinstance(value, int | float)}
    values = saved | {"calibration": bool(saved["folds"]), "column_rate_scale": 10.0}
    if saved["curves"]:
        values["embedding_dim"] = max(min(numbers["embedding_dim"], 2048 // columns), 1)
    if saved["curves"] and saved["model_type"] == "wide_deep":
        scale = 0 if task == "regression" else (rows / 10_000) ** 2
        values["column_rate_scale"] = min(max(scale, 0.3), 10.0)
    if task == "multiclass" and rows >= 10_000:
        values["learning_rate"] = round(3 * numbers["learning_rate"], 12)
    if numbers["dropout"] < 0:
        is_light = task == "multiclass" and rows >= 3000
        values["dropout"] = 0.0 if task == "regression" else 0.1 if is_light else 0.3
    per_epoch = max(math.ceil(rows / numbers["batch_size"]), 1)
    steps = numbers["train_steps"] or math.ceil(numbers["train_epochs"] * per_epoch)
    if not steps:
        steps = min(max(rows // 2, 600), 3000)
        steps = min(max(rows // 10, 300), 1800) if task == "binary" else steps
        steps = max(steps, 5 * per_epoch)
        values["train_steps"] = _final_step(assets.parent) or steps
    if saved.get("epochs_between_evals") == 0:
        values["epochs_between_evals"] = max(min(max(steps // 30, 10), 200) // per_epoch, 1)
    return values


def _final_step(folder: Path) -> int:
    """The length of a finished run, which is exact even if some of its rows had no label."""
    try:
        results = json.loads((folder / "results.json").read_bytes())
        return results["step"] if results["finished"] else 0
    except (OSError, ValueError, LookupError, TypeError):
        return 0


def weights(values: Weights) -> list[Weights]:
    """Returns two candidates, because the first lookup table may be the wide or the deep one."""
    names = {
        "model/wide_deep/trust.0": "model/temperature_scaling/temperature.0",
        "model/curves/kernel.0": f"{_DEEP}/numeric_embeddings/curves/kernel.0",
    }
    for key in values:
        if key.startswith("model/wide_deep/deep/dense/"):
            names[key] = key.replace("model/wide_deep/deep", f"{_DEEP}/sequential")
    wide = f"{_WIDE}/sparse_linear/lookup/table.0"
    embeddings = f"{_DEEP}/category_embeddings/lookup/table.0"
    return [
        renamed(values, names | {"model/lookup/table.0": wide, "model/lookup/table.1": embeddings}),
        renamed(values, names | {"model/lookup/table.0": embeddings}),
    ]
