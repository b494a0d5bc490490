"""Lists the packages for the job's environment: this project's and the script's."""

import ast
import contextlib
import importlib.metadata
import json
import os
import re
import sys
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path

from common.base import console
from common.base.errors import UserError

PROJECT = "tf-recipes"
SOURCE = Path(__file__).parents[2]  # A checkout, or site-packages.
_TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tensorflow-macos", "tensorflow-aarch64")
# What the launcher and a sweep import, by module and by package. A recipe needs more.
CORE = {"tensorflow": "tensorflow", "keras": "keras", "numpy": "numpy", "absl": "absl-py"}
CORE |= {"filelock": "filelock", "lazy_loader": "lazy-loader", "pynvml": "nvidia-ml-py"}
CORE |= {"psutil": "psutil", "tqdm": "tqdm"}
_FOR_SCRIPTS = re.compile(r"common\.(devices|autogpu|jobs|launch|base)\b")
# Modules that Keras, TensorFlow or pandas import only when the code or the command says this.
_IMPLIED = {
    "jax": r"KERAS_BACKEND\W+jax\b",
    "torch": r"KERAS_BACKEND\W+torch\b",
    "tf_keras": r"TF_USE_LEGACY_KERAS\W+(1|[Tt]rue)",
    "tensorboard": r"TensorBoard\(|\bsummary\.|--profile",
    "pyarrow": r"(read|to)_(parquet|feather)",
    "openpyxl": r"(read|to)_excel",
    "matplotlib": r"\.plot\b",
}
_LEGACY_KERAS, _BACKEND = "TF_USE_LEGACY_KERAS", "KERAS_BACKEND"
_ESTIMATOR_TF, _ESTIMATOR_PYTHON = "2.15", "3.11"


def keras_variables() -> dict[str, str]:
    """The environment variables that choose a Keras, which the job inherits."""
    return {name: os.environ[name] for name in (_LEGACY_KERAS, _BACKEND) if name in os.environ}


def python_version(tf_version: str) -> str:
    """A version of Python that the job's TensorFlow is known to have a build for."""
    return _ESTIMATOR_PYTHON if tf_version == _ESTIMATOR_TF else f"3.{sys.version_info.minor}"


def imports_of(script: Path, words: Iterable[str]) -> tuple[set[Path], set[str]]:
    """Returns the script with the user's modules that it uses, and their third-party imports.

    The imports include "common" if the code uses the recipes' library. `words` is the command.
    """
    files, outside, pending = {script}, set(), [script]
    while pending:
        file = pending.pop()
        for level, name in _imports(file):
            bases = file.parents[level - 1 : level] if level else [script.parent, Path.cwd()]
            top = name.partition(".")[0]
            if not level and top in ("common", "recipes") and not _FOR_SCRIPTS.match(name):
                outside.add("common")
            if not level and top == "common":
                continue
            if found := {path for base in bases for path in _module_files(base, name)}:
                pending += found - files
                files |= found
            elif not level and not any(_module_files(base, top) for base in bases):
                outside.add(top)
    return files, (outside | _implied_modules(files, words)) - {*sys.stdlib_module_names, "recipes"}


def _implied_modules(files: Iterable[Path], words: Iterable[str]) -> set[str]:
    lines = [*words, *(f"{name}={value}" for name, value in keras_variables().items())]
    for file in files:
        with contextlib.suppress(OSError):
            lines.append(file.read_text(errors="replace"))
    text = "\n".join(lines)
    return {module for module, sign in _IMPLIED.items() if re.search(sign, text)}


def _imports(file: Path) -> Iterator[tuple[int, str]]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # The job will report it.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((0, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    yield node.level, f"{node.module or ''}.{alias.name}".lstrip(".")


def _module_files(base: Path, name: str) -> list[Path]:
    """For the name `a.b.c`, returns the files of `a`, `a.b` and `a.b.c`."""
    parts = name.split(".")
    stems = [base.joinpath(*parts[: i + 1]) for i in range(len(parts))]
    paths = (path for stem in stems for path in (Path(f"{stem}.py"), stem / "__init__.py"))
    return [path for path in paths if path.is_file()]


def requirements(modules: Iterable[str], tf_version: str = "") -> dict[str, str]:
    """Maps each package to its line for pip. The versions are those that are installed here."""
    tensorflow = next(filter(None, map(_version, _TENSORFLOWS)), "")
    wants_estimator = tf_version == _ESTIMATOR_TF and not tensorflow.startswith(_ESTIMATOR_TF)
    wanted = {_name(line): line for line in (_estimator() if wants_estimator else _declared())}
    modules, declared = set(modules), wanted
    if "common" not in modules:
        wanted = {name: line for name, line in wanted.items() if name in CORE.values()}
    if tensorflow and not wants_estimator:  # The Estimator's environment lacks some on purpose.
        wanted = {name: f"{name}=={_version(name)}" for name in wanted if _version(name)}
        wanted["tensorflow"] = f"tensorflow=={tensorflow}"

    modules -= {"common", *CORE, *wanted}
    providers = importlib.metadata.packages_distributions() if modules else {}
    needed = {_name(package) for module in modules for package in providers.get(module, ())}
    for name in needed - wanted.keys():
        if not _is_from_an_index(name):  # A package of that name in the index may be a stranger's.
            console.warn(f"{name} did not come from a package index, so the job will lack it.")
        else:  # The versions that suit this TensorFlow may not suit the Estimator's.
            pinned = f"{name}=={_version(name)}"
            wanted[name] = declared.get(name, name) if wants_estimator else pinned
    if absent := modules - providers.keys():
        wanted = {name: line for name, line in _listed().items() if not _version(name)} | wanted
    for name in absent & (_IMPLIED.keys() - {"tf_keras"}):
        wanted.setdefault(name, declared.get(name, name))
    if "tf_keras" in absent:  # Each release of it works with one release of TensorFlow.
        release = re.search(r"==(\d+\.\d+)", wanted.get("tensorflow", ""))
        wanted["tf-keras"] = f"tf-keras~={release[1]}.0" if release else "tf-keras"
    return wanted


def _estimator() -> list[str]:
    path = SOURCE / "requirements/estimator.txt"
    if not path.is_file():
        raise UserError(
            f"Building an environment for --tf_version={_ESTIMATOR_TF} needs a checkout of this "
            "project.\nRun the command from one, or name a Python on the remote host that has that "
            "TensorFlow: --remote_python=PATH."
        )
    return path.read_text().splitlines()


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
    """The plain lines of the working folder's requirements.txt, for packages missing here."""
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
