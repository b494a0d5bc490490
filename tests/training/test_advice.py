"""Each piece of advice is followed to the letter, and loses no work."""

import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from common import tf
from common.hardware.step import TrainStep
from common.training.checkpoints import Checkpoints
from tests.support import (
    ROOT,
    TINY,
    assert_same_values,
    checkpoints,
    read_until,
    results,
    wait_until,
)


def advised_flags(log):
    return shlex.split(re.search(r" -m recipes\.\w+ (.*)", log)[1])


@pytest.fixture
def flags(tmp_path):
    return [*TINY["shakespeare"], f"--model_dir={tmp_path}/a run", "--train_steps=20"]


def test_no_message_advises_starting_over():
    sources = [path.read_text() for path in ROOT.glob("[cr]*/**/*.py")]
    assert len(sources) > 100
    assert not [hit for text in sources for hit in re.findall(r"(?:pass|with|use) --clean", text)]


@pytest.mark.parametrize(
    ("target", "error", "added"),
    [
        ("os.fsync", OSError(28, "No space left on device"), []),
        (None, tf.errors.ResourceExhaustedError(None, None, "No space left on device"), []),
        (None, tf.errors.ResourceExhaustedError(None, None, "OOM"), ["--accumulate=2"]),
    ],
)
@pytest.mark.slow
def test_a_clean_run_that_runs_out_of_room_goes_on_from_its_checkpoint(
    recipe, flags, during_step, monkeypatch, target, error, added
):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        breaking = (target, fail) if target else (TrainStep, "_run", fail)
        during_step(3, lambda step: patch.setattr(*breaking))
        flags[-1] = "--train_steps=4"
        log = recipe("shakespeare", "--clean", *flags, "--checkpoint_secs=0", status=1).err
    assert advised_flags(log) == ["--noxla", *flags, "--checkpoint_secs=0", *added]
    assert "from step 2." in recipe("shakespeare", *advised_flags(log)).err


@pytest.mark.parametrize("saving", ["--checkpoint_secs=60", "--checkpoint_secs=0"])
def test_after_a_divergence_the_advised_command_trains_well(recipe, flags, tmp_path, saving):
    log = recipe("shakespeare", *flags, saving, "--train_steps=60", "--learning_rate=100", status=1)
    assert "start from the beginning" in log.err
    recipe("shakespeare", *advised_flags(log.err))
    assert results(tmp_path / "a run")["validation"]["loss"] < 3.2


def test_a_late_divergence_goes_back_to_the_last_sound_checkpoint(recipe, reference, tmp_path):
    folder = shutil.copytree(reference("shakespeare"), tmp_path / "run")
    flags = [TINY["shakespeare"][0], f"--model_dir={folder}", "--length=1", "--train_steps=60"]
    log = recipe("shakespeare", *flags, "--checkpoint_secs=0", "--learning_rate=100", status=1).err
    assert "go back to step 20" in log
    assert list(folder.glob("checkpoints/*.diverged"))
    assert "from step 20" in recipe("shakespeare", *advised_flags(log)).err
    assert (
        results(folder)["validation"]["loss"]
        < results(reference("shakespeare"))["validation"]["loss"]
    )


@pytest.mark.parametrize(
    "job",
    [
        {"SLURM_JOB_ID": "1", "SLURM_RESTART_COUNT": "1"},
        {"JOB_ID": "1", "SGE_ROOT": "/", "RESTARTED": "1"},
    ],
)
def test_a_requeued_job_is_not_wiped_by_its_own_clean(
    recipe, reference, tmp_path, monkeypatch, job
):
    folder = shutil.copytree(reference("census"), tmp_path / "run")
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    flags = [*TINY["census"], f"--model_dir={folder}", "--train_steps=21", "--clean"]
    assert "from step 20" in recipe("census", *flags).err


DAMAGES = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "garbled": lambda path: path.write_bytes(b"\xff\xfe" + path.read_bytes()[2:]),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("name", TINY)
@pytest.mark.slow
def test_a_damaged_asset_is_named_and_training_again_mends_it(recipe, reference, tmp_path, name):
    folder = shutil.copytree(reference(name), tmp_path / "run")
    (asset,) = folder.glob("assets/*")
    sound = asset.read_bytes()
    for damage in DAMAGES.values():
        asset.write_bytes(sound)
        damage(asset)
        log = recipe(name, f"--model_dir={folder}", "--mode=eval", status=1).err
        assert f"Error: {asset} is" in log
        assert "run its training command again" in log
    recipe(name, *TINY[name], f"--model_dir={folder}")
    assert asset.read_bytes() == sound
    assert_same_values(folder, reference(name))


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("damage", ["emptied", "garbled", "deleted"])
def test_a_damaged_asset_of_format_1_is_named(recipe, tmp_path, name, damage):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-1" / name, tmp_path / "run")
    (asset,) = folder.glob("assets/*")
    DAMAGES[damage](asset)
    flags = [TINY[name][0], f"--model_dir={folder}", "--mode=eval"]
    assert f"Error: {asset} is" in recipe(name, *flags, status=1).err


@pytest.mark.slow
@pytest.mark.parametrize("nohup", [False, True])
def test_a_hangup_saves_with_stderr_gone_unless_under_nohup(tmp_path, nohup):
    flags = [f"--model_dir={tmp_path}", "--noxla", "--train_steps=10000000", "--units=4"]
    command = [*["nohup"] * nohup, sys.executable, "-m", "examples.gan", *flags]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **streams) as process:
        read_until(process.stderr, "Weights on")
        process.stderr.close()
        process.stdout.close()
        process.send_signal(signal.SIGHUP)
        if nohup:  # It lives to hear two more signals.
            process.send_signal(signal.SIGUSR1)
            wait_until(lambda: checkpoints(tmp_path))
            process.terminate()
        assert process.wait(60) == 128 + (signal.SIGTERM if nohup else signal.SIGHUP)
    assert Checkpoints(tmp_path / "checkpoints").latest().progress["step"] > 10
