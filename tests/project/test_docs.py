"""The docs name only what exists, and their commands run."""

import re
import shlex

import pytest

from tests.support import ROOT, TINY, python, results, tiny_bert, tiny_llama

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TARGETS = {"sample": ("shakespeare", "--mode=sample"), "chat": ("chatbot", "--mode=chat")}
# Of schedulers, pip, Docker, TensorBoard, the hub and a user's script.
FOREIGN_FLAGS = {
    "gres",
    "signal",
    "nodes",
    "ntasks",
    "logdir",
    "pty",
    "no-deps",
    "epochs",
}
FOREIGN_FLAGS |= {"local-dir", "host", "database_credentials", "key_file", "jinja"}
FOREIGN_FLAGS |= {"flag", "json", "lr", "out"}  # Of common.runs, and of a script in a sweep.
FOREIGN_FLAGS |= {"time", "mem", "partition", "account", "array"}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_target_and_flag_exists():
    source = "".join(p.read_text() for p in ROOT.glob("[crbt]*/**/*.py") if "tests" not in p.parts)
    flags = set(re.findall(r"(\w+): [^=\n]+ = (?:flags\.)?flag\(", source)) | {"help", "flagfile"}
    flags |= set(re.findall(r'short="(\w+)"', source))
    targets = set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    targets |= {"train-mine", "train-template", "train-"}
    for page in PAGES:
        text = page.read_text()
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
            target = page.parent / link if link else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {link}#{anchor}"
        for name in set(re.findall(r"(?<![\w-])--([a-z_][a-z0-9_-]*)", text)) - FOREIGN_FLAGS:
            assert name in flags or name.removeprefix("no") in flags, f"{page.name}: --{name}"
        for name in re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE):
            assert name in targets, f"{page.name}: make {name}"


@pytest.mark.slow
def test_the_whole_recipe_in_the_docs_learns(tmp_path):
    page = (ROOT / "docs/writing-a-recipe.md").read_text()
    (tmp_path / "mine.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    done = python("mine.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert results(tmp_path / "runs/mine")["test"]["loss"] < 0.2


def recipe_commands(page):
    """Those that need no other machine and no other environment, as a recipe and its flags."""
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    for line in "".join(blocks).replace("\\\n", " ").splitlines():
        words = shlex.split(line.rpartition("| ")[2].partition(" > ")[0], comments=True)
        flags = [f for word in words[2:] for f in shlex.split(word.partition("ARGS=")[2])]
        if words[:2] == ["python", "-m"] and words[2].startswith("recipes."):
            command = (words[2].removeprefix("recipes."), *words[3:])
        elif words[:1] == ["make"]:
            command = (*TARGETS.get(words[1], [words[1].removeprefix("train-")]), *flags)
        else:
            continue
        is_local = not re.search("--remote|--run_on|--submit|--mode=serve", line)
        if command[0] in (*TINY, "finetune", "classify") and is_local:
            yield command


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(recipe_commands(p))], ids=lambda p: p.name
)
def test_the_commands_run_in_order_at_a_small_size(recipe, page, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(ROOT / "data")
    monkeypatch.chdir(tmp_path)
    tiny = TINY | {"finetune": tiny_llama.flags(tmp_path / "llama")}
    tiny["classify"] = tiny_bert.flags(tmp_path / "bert")
    for name, *flags in recipe_commands(page):
        if not any(flag.startswith("--mode=") for flag in flags):
            sizes = [flag for flag in tiny[name] if not flag.startswith(("--data", "--label"))]
            flags += [*sizes, "--train_steps=2", "--nodownload_if_missing"]
        outcome = recipe(name, *flags, stdin="Hello\n")
        assert outcome.out or "Exported" in outcome.err
