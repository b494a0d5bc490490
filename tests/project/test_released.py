"""What commit 02dd3c4 released keeps working. The list of its names is never written again."""

import importlib
import inspect
import re
import subprocess

import pytest

import recipes
from common import _moved
from tests.support import ROOT, TINY, python, results

RELEASE = "02dd3c4"
NAMES = (ROOT / f"tests/fixtures/names-{RELEASE}.txt").read_text().splitlines()


def fault_in(line):
    """A line is `module`, `module:name`, or `module:name(required, optional=, *, keyword=)`."""
    module, _, rest = line.partition(":")
    path, is_called, parameters = rest.removesuffix(")").partition("(")
    found = importlib.import_module(module)
    for name in filter(None, path.split(".")):
        fields = getattr(found, "__dataclass_fields__", ())
        if not hasattr(found, name):
            return None if name in fields else "is gone"
        found = getattr(found, name)
    if not is_called:
        return None
    signature = inspect.signature(found)
    positional, _, keywords = (re.findall(r"\w+=?", part) for part in parameters.partition("*"))
    named = [name.rstrip("=") for name in positional]
    is_open = any(p.kind == p.VAR_POSITIONAL for p in signature.parameters.values())
    if list(signature.parameters)[: len(named)] != named and not is_open:
        return f"is now {signature}"
    try:
        signature.bind(*named, **{name.rstrip("="): 0 for name in keywords})
        signature.bind(
            *(name for name in positional if "=" not in name),
            **{name: 0 for name in keywords if "=" not in name},
        )
    except TypeError as error:
        return str(error)
    return None


def test_every_module_function_class_parameter_and_flag_is_there():
    lines = [line for line in NAMES if not line.startswith("make ")]
    assert len(lines) > 800
    assert {line: fault for line in lines if (fault := fault_in(line))} == {}


def test_the_check_notices_a_break():
    for line in ("common.flags:gone", "common.flags:specs(other)", "common.flags:specs()"):
        assert fault_in(line)


def test_every_make_target_is_there():
    targets = re.findall(r"^([a-z%-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {line[5:] for line in NAMES if line.startswith("make ")} <= set(targets)


def test_an_old_path_gives_the_same_objects_as_the_new_one():
    for old, homes in _moved.MOVED.items():
        module, home = importlib.import_module(old), importlib.import_module(homes.split()[0])
        for name, value in vars(home).items():
            assert name.startswith("_") or getattr(module, name) is value, f"{old}.{name}"
        assert not (ROOT / old.replace(".", "/")).with_suffix(".py").exists()


@pytest.mark.parametrize("name", TINY)
def test_a_recipe_copied_from_the_release_runs_unchanged(recipe, name, tmp_path, monkeypatch):
    show = ["git", "show", f"{RELEASE}:recipes/{name}.py"]
    shown = subprocess.run(show, cwd=ROOT, capture_output=True, check=False)
    if shown.returncode:
        pytest.skip(f"this checkout's history lacks {RELEASE}")
    (tmp_path / f"old_{name}.py").write_bytes(shown.stdout)
    monkeypatch.setattr(recipes, "__path__", [str(tmp_path)])
    flags = [f"old_{name}", *TINY[name], f"--model_dir={tmp_path}/run"]
    recipe(*flags, "--train_steps=2")
    scores = recipe(*flags, "--mode=eval").json
    assert scores["loss"] == pytest.approx(results(tmp_path / "run")["test"]["loss"], rel=1e-4)


def test_a_moved_command_still_runs():
    done = python("-m", "common.datasets.fetch", "--help")
    assert (done.returncode, "--data_dir" in done.stdout) == (0, True), done.stderr
