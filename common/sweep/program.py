"""Finds what a sweep runs, and whether that is a recipe or a plain script."""

import ast
import importlib.util
import os
import re
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from common.base import flags
from common.base.errors import UserError
from common.base.flags import Values
from common.base.settings.devices import JobSettings
from common.base.settings.run import RunSettings

_SIGNS_OF_A_RECIPE = {"common.Recipe", "common.RunSettings", "recipe.main"}


class Program(NamedTuple):
    words: list[str]  # The words after `python` that run it.
    file: Path
    is_recipe: bool


def find(name: str) -> Program:
    """`name` is a file, a module, or the name of a recipe in `recipes`."""
    if os.path.isfile(name):
        return Program([name], Path(name), _is_recipe(Path(name)))
    for module in (f"recipes.{name}", name) if re.fullmatch(r"\w+(\.\w+)*(?<!\.py)", name) else ():
        try:
            spec = importlib.util.find_spec(module)
        except (ImportError, ValueError):
            continue
        if spec and spec.has_location and spec.origin and not spec.submodule_search_locations:
            return Program(["-m", module], Path(spec.origin), _is_recipe(Path(spec.origin)))
    raise UserError(
        f"There is no recipe or script {name}. Give a name, a module or a file, as in census, "
        "recipes.census or train.py."
    )


def _is_recipe(file: Path) -> bool:
    """This reads the source, because importing a plain script would start its training."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{file} is not valid Python: {error}.") from None
    names = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
    names |= {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
    return not names.isdisjoint(_SIGNS_OF_A_RECIPE)


def job_settings(recipe: Program) -> type[JobSettings]:
    """Imports the recipe only if it replaces a job's flag, such as --env, by its own.

    The machine that sends a job need not have TensorFlow.
    """
    nodes = ast.walk(ast.parse(recipe.file.read_bytes()))
    fields = {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AnnAssign)}
    return (
        settings_and_presets(recipe)[0] if fields & flags.specs(JobSettings).keys() else JobSettings
    )


def settings_and_presets(recipe: Program) -> tuple[type[RunSettings], Mapping[str, Values]]:
    """Imports the recipe, so that a mistyped flag is refused before any run."""
    names = {}
    if recipe.words[0] == "-m":
        names = vars(importlib.import_module(recipe.words[1]))
    elif b"__main__" in recipe.file.read_bytes():  # Without that guard, importing would run it.
        sys.path.insert(0, str(recipe.file.resolve().parent))
        names = runpy.run_path(str(recipe.file))
    declared = [getattr(names.get("recipe"), "settings", None), names.get("Settings")]
    for found in (*declared, *reversed(names.values())):
        if isinstance(found, type) and issubclass(found, RunSettings):
            return found, getattr(names.get("recipe"), "presets", {})
    raise UserError(
        f"Cannot find the flags of the recipe {recipe.file}. Define `recipe` at the top level, and "
        'call recipe.main() under `if __name__ == "__main__":`.'
    )
