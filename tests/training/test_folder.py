import os
import pickle
import shutil
import subprocess

import numpy as np
import pytest

from common.hardware.hosts import Hosts
from common.training.checkpoints import Checkpoint, Checkpoints
from common.training.folder import RunFolder
from tests.support import TINY, checkpoints, contents, results


@pytest.fixture
def folder(reference, tmp_path):
    return shutil.copytree(reference("shakespeare"), tmp_path / "a moved run")


@pytest.fixture
def shakespeare(recipe, folder):
    return lambda *flags, **options: recipe(
        "shakespeare", f"--model_dir={folder}", *flags, **options
    )


def test_a_second_trainer_is_refused_but_sampling_works(shakespeare, folder):
    with RunFolder(folder, "shakespeare").opened_for_training(Hosts(), clean=False):
        assert "Another process is training" in shakespeare(*TINY["shakespeare"], status=1).err
        assert len(shakespeare("--mode=sample", "--length=9").out) == 10


def test_clean_deletes_only_what_the_run_wrote(shakespeare, folder):
    mine = [folder / "notes.txt", folder / "checkpoints/keep.npz", folder / "assets/mine"]
    for path in mine:
        path.write_text("mine")
    shakespeare(*TINY["shakespeare"], "--clean", "--train_steps=1", "--cell=gru")
    assert [path.name for path in checkpoints(folder)] == ["step-00000001.best.npz"]
    assert len(list(folder.glob("events/train/*"))) == 1
    assert [path.read_text() for path in mine] == ["mine"] * 3


@pytest.mark.parametrize(("name", "flags"), [("thesis.tex", ["--clean"]), ("results.json", [])])
def test_a_folder_that_is_no_run_is_left_alone(recipe, tmp_path, name, flags):
    (tmp_path / name).write_text("mine")
    outcome = recipe("census", *TINY["census"], f"--model_dir={tmp_path}", *flags, status=1)
    assert "is not a run folder" in outcome.err
    assert os.listdir(tmp_path) == [name]


def test_a_newer_format_is_refused(shakespeare, folder):
    (folder / "run.json").write_text('{"format": 4, "anything": "else"}')
    before = contents(folder)
    for flag in ("--mode=sample", "--clean"):
        assert "has format 4" in shakespeare(flag, status=1).err
    assert contents(folder) == before


def test_loading_runs_nothing_from_a_checkpoint(shakespeare, folder, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (folder / "checkpoints/step-00000098.best.npz").write_bytes(pickle.dumps(Payload()))
    np.savez(folder / "checkpoints/step-00000099.best.npz", progress=np.array([Payload()]))
    assert shakespeare("--mode=sample", "--length=1").err.count("is damaged") == 2
    assert not (tmp_path / "ran").exists()


def test_an_overfitted_run_offers_its_last_weights(recipe, tmp_path):
    where = f"--model_dir={tmp_path}"
    flags = ["--folds=0", "--members=1", "--nocurves", "--train_epochs=40", "--learning_rate=0.1"]
    log = recipe("census", *TINY["census"], where, *flags).err
    assert "--checkpoint=last" in log
    last = recipe("census", where, "--mode=eval", "--checkpoint=last").json
    assert last["loss"] != pytest.approx(results(tmp_path)["test"]["loss"])
    for path in checkpoints(tmp_path)[:-1]:
        path.unlink()
    assert last == recipe("census", where, "--mode=eval").json


def test_the_last_three_and_the_best_two_are_kept(tmp_path):
    store = Checkpoints(tmp_path)
    for step in range(1, 10):
        store.save(Checkpoint({}, {"step": step}), best=step <= 3)
    assert [int(path.name[5:13]) for path in store.paths()] == [9, 8, 7, 3, 2]
    assert (store.chosen().progress, store.latest().progress) == ({"step": 3}, {"step": 9})


def test_a_full_disk_stops_the_run_and_spares_the_checkpoints(recipe, folder, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", disk]).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        shutil.copytree(folder, disk / "run")
        before = contents(disk / "run/checkpoints")
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 24_000))
        flags = ["shakespeare", *TINY["shakespeare"], f"--model_dir={disk}/run", "--train_steps=21"]
        assert "No space left" in recipe(*flags, status=1).err
        assert contents(disk / "run/checkpoints") == before
        (disk / "filler").unlink()
        assert "from step 20" in recipe(*flags).err
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_save_removes_what_a_killed_one_left(tmp_path):
    (tmp_path / "step-00000001.npz.partial").write_bytes(b"half")
    saved = Checkpoints(tmp_path).save(Checkpoint({}, {"step": 2}), best=False)
    assert list(tmp_path.iterdir()) == [saved]
