import os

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
        path.write_bytes(path.read_bytes()[:1000])
    assert train()[0] == scores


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
