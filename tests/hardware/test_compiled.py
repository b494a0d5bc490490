import os
from functools import partial
from pathlib import Path

import pytest

from common.hardware import compiled
from tests.support import TINY, python, results


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RECIPES_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TF_XLA_FLAGS", "")
    return tmp_path / "cache"


def test_each_kind_of_machine_has_a_folder_of_its_own(cache, monkeypatch):
    for threads in (1, 2):
        monkeypatch.setenv("TF_XLA_FLAGS", "--theirs")
        compiled.keep_on_disk(threads)
        assert str(cache) in os.environ["TF_XLA_FLAGS"]
        assert os.environ["TF_XLA_FLAGS"].endswith(" --theirs")
    assert len(list(cache.glob("xla/*"))) == 2


def test_with_no_place_for_it_there_is_no_cache(cache):
    cache.write_text("a file")
    compiled.keep_on_disk(2)
    assert os.environ["TF_XLA_FLAGS"] == ""


def test_the_oldest_entries_make_room(cache, monkeypatch):
    monkeypatch.setattr(compiled, "MAX_BYTES", 25)
    (cache / "xla/other").mkdir(parents=True)
    for age in range(3):
        entry = cache / f"xla/other/xla_compile_cache_{age}.pb"
        entry.write_bytes(bytes(10))
        os.utime(entry, (100 - age, 100 - age))
    compiled.keep_on_disk(2)
    assert sorted(path.stem[-1] for path in cache.rglob("*.pb")) == ["0", "1"]


@pytest.mark.slow
def test_a_second_run_loads_its_step_and_a_damaged_entry_costs_only_time(cache, tmp_path):
    def train():
        flags = ["--train_steps=3", "--clean", f"--model_dir={tmp_path}/run"]
        done = python("-m", "recipes.template", *TINY["template"], *flags)
        assert (done.returncode, "uncompiled" in done.stderr) == (0, False), done.stderr
        entries = {path: path.stat().st_mtime_ns for path in cache.rglob("*.pb")}
        return results(tmp_path / "run")["test"], entries

    scores, entries = train()
    assert entries
    assert train() == (scores, entries)
    for path in entries:
        content = path.read_bytes()  # Its end is machine code.
        path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\xff"))
    assert train()[0] == scores


@pytest.mark.parametrize(
    "damage", [lambda content: content, lambda content: content[:-1], bytes.upper, lambda _: b""]
)
def test_tensorflow_sees_an_entry_only_if_it_is_intact(cache, monkeypatch, damage):
    at_exit = []
    monkeypatch.setattr("atexit.register", lambda *call: at_exit.append(partial(*call)))

    def start():
        monkeypatch.setenv("TF_XLA_FLAGS", "")
        compiled.keep_on_disk(2)
        return Path(os.environ["TF_XLA_FLAGS"].split()[0].partition("=")[2])

    (start() / "xla_compile_cache_1.pb").write_bytes(b"code")
    at_exit.pop()()
    (entry,) = cache.rglob("*.pb")
    entry.write_bytes(damage(b"code"))
    seen = {path.name: path.read_bytes() for path in start().iterdir()}
    assert seen == ({"xla_compile_cache_1.pb": b"code"} if damage(b"code") == b"code" else {})


def test_only_the_owner_can_read_the_cache_even_if_it_existed(cache):
    (cache / "xla/old").mkdir(parents=True)
    (cache / "xla").chmod(0o755)
    compiled.keep_on_disk(2)
    assert (cache / "xla").stat().st_mode & 0o777 == 0o700
    assert str(cache) in os.environ["TF_XLA_FLAGS"]


def test_another_users_cache_is_not_used(cache, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    compiled.keep_on_disk(2)
    assert os.environ["TF_XLA_FLAGS"] == ""
