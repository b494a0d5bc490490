"""Copies a recipe under a new name, and gives it a test."""

import keyword
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from common.base import errors, flags
from common.base.errors import UserError

TEST = """import json


def test_training_longer_lowers_the_validation_loss(recipe, tmp_path):
    def loss_after(steps):
        recipe("{name}", "--data=builtin", f"--model_dir={{tmp_path}}", f"--train_steps={{steps}}")
        return json.loads((tmp_path / "results.json").read_text())["validation"]["loss"]

    assert loss_after(2) > loss_after(30)
"""


@dataclass(frozen=True)
class Settings(flags.Flags):
    """The new recipe."""

    name: str = flags.flag("", "Name of the new recipe.")
    source: str = flags.flag("template", "The recipe to copy.")


def create(name: str, source: str, root: Path) -> list[Path]:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or keyword.iskeyword(name):
        raise UserError("Give a name that Python can import, as in: make new-recipe NAME=my_model")
    # The Estimator has an environment of its own, which a copy's target and test would not use.
    sources = {path.stem for path in root.glob("recipes/[a-z]*.py")} - {"census_estimator"}
    if source not in sources:
        raise UserError(f"FROM must be one of {', '.join(sorted(sources))}.")
    recipe, test = root / f"recipes/{name}.py", root / f"tests/recipes/test_{name}.py"
    for path in (recipe, test):
        if path.exists():
            raise UserError(f"{path} exists. Choose another NAME.")
    text = (root / f"recipes/{source}.py").read_text()
    recipe.write_text(text.replace(f"-m recipes.{source}", f"-m recipes.{name}"))
    test.write_text(TEST.format(name=name))
    return [recipe, test]


if __name__ == "__main__":
    with errors.reported():
        settings = Settings(**flags.parse(Settings, sys.argv, __doc__))
        written = " and ".join(map(str, create(settings.name, settings.source, Path())))
        print(f"Wrote {written}. Next: make train-{settings.name}")
