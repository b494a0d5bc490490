"""What the job's environment needs: this project's packages and the script's, as they are here."""

import ast
import contextlib
import importlib.metadata
import json
import re
import sys
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path

from common.base import console

PROJECT = "tf-recipes"
SOURCE = Path(__file__).parents[2]  # A checkout, or site-packages.
_TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tensorflow-macos", "tensorflow-aarch64")


def imports_of(script: Path) -> tuple[set[Path], set[str]]:
    """The script with the user's own modules that it leads to, and the others that they import."""
    files, outside, pending = {script}, set(), [script]
    while pending:
        file = pending.pop()
        for level, name in _imports(file):
            bases = file.parents[level - 1 : level] if level else [script.parent, Path.cwd()]
            top = name.partition(".")[0]
            if not level and top == "common":
                continue
            if found := {path for base in bases for path in _module_files(base, name)}:
                pending += found - files
                files |= found
            elif not level and not any(_module_files(base, top) for base in bases):
                outside.add(top)
    return files, outside - {*sys.stdlib_module_names, "recipes"}


def _imports(file: Path) -> Iterator[tuple[int, str]]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # Python will say so when it runs.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((0, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    yield node.level, f"{node.module or ''}.{alias.name}".lstrip(".")


def _module_files(base: Path, name: str) -> list[Path]:
    """Of `a.b.c`, those of `a`, `a.b` and `a.b.c`."""
    parts = name.split(".")
    stems = [base.joinpath(*parts[: i + 1]) for i in range(len(parts))]
    paths = (path for stem in stems for path in (Path(f"{stem}.py"), stem / "__init__.py"))
    return [path for path in paths if path.is_file()]


def requirements(modules: Iterable[str]) -> dict[str, str]:
    """A line for pip, by the name of its package."""
    ours = {_name(line): line for line in _declared()}
    tensorflow = next(filter(None, map(_version, _TENSORFLOWS)), "")
    if tensorflow:  # This environment is the model. The Estimator's lacks some of ours on purpose.
        wanted = {name: f"{name}=={_version(name)}" for name in ours if _version(name)}
        wanted["tensorflow"] = f"tensorflow=={tensorflow}"
    else:
        wanted = dict(ours)
    modules = set(modules) - {"tensorflow", *ours}
    providers = importlib.metadata.packages_distributions() if modules else {}
    for name in {_name(package) for module in modules for package in providers.get(module, ())}:
        if _is_from_an_index(name):
            wanted[name] = f"{name}=={_version(name)}"
        else:  # A package of that name in the index would be a stranger's.
            console.warn(f"{name} did not come from an index, so it is not installed there.")
    if modules - providers.keys():
        wanted = {name: line for name, line in _listed().items() if not _version(name)} | wanted
    return wanted


def _declared() -> list[str]:
    with contextlib.suppress(OSError, KeyError, tomllib.TOMLDecodeError):
        project = tomllib.loads((SOURCE / "pyproject.toml").read_text())["project"]
        if project["name"] == PROJECT:
            return project["dependencies"]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return [
            line for line in importlib.metadata.requires(PROJECT) or () if "extra ==" not in line
        ]
    return []


def _listed() -> dict[str, str]:
    """The plain lines of the working folder's requirements.txt, for what only the job imports."""
    path = Path("requirements.txt")
    lines = path.read_text("utf-8-sig", "replace").splitlines() if path.is_file() else []
    plain = (line.partition("#")[0].strip() for line in lines)
    named = {_name(line): line for line in plain if re.fullmatch(r"\w[^@/\\]*", line)}
    return {name: line for name, line in named.items() if name not in (PROJECT, *_TENSORFLOWS)}


def _name(requirement: str) -> str:
    return re.sub(r"[_.]", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return ""


def _is_from_an_index(name: str) -> bool:
    package = importlib.metadata.distribution(name)
    by_conda = (package.read_text("INSTALLER") or "").strip() == "conda"
    return by_conda or not json.loads(package.read_text("direct_url.json") or "{}")
