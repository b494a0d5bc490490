"""Exports and the TFDS cache on a small file system of their own, as in a container."""

import subprocess
import sys

import pytest

from common.base import exports
from common.base.errors import UserError
from tests.support import tiny_llama


@pytest.fixture
def on_volume(tmp_path):
    """Runs a recipe while tmp_path/volume is a mount point, and returns its output and files."""
    unshare, volume = ["unshare", "--map-root-user", "--mount"], tmp_path / "volume"
    volume.mkdir()
    if subprocess.run([*unshare, "true"], check=False).returncode:
        pytest.skip("This needs user namespaces.")

    def run(size, name, *flags):
        script = f'mount -t tmpfs -o size={size} none "$0" && "$@"; echo "status $?"; ls -A "$0"'
        command = [*unshare, "sh", "-c", script, volume, sys.executable, "-m", f"recipes.{name}"]
        done = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=600)
        return done.stderr, done.stdout.splitlines()

    return run


@pytest.mark.slow
def test_an_export_fills_a_mount_point(on_volume, reference, tmp_path):
    flags = "--mode=export", f"--model_dir={reference('census')}", f"--export_dir={tmp_path}/volume"
    said, listed = on_volume("50m", "census", *flags)
    assert {"status 0", "saved_model.pb"} <= set(listed), said


@pytest.mark.slow
@pytest.mark.parametrize("name", ["census", "finetune"])
def test_a_full_disk_names_the_export_and_leaves_nothing(
    on_volume, recipe, reference, tmp_path, name
):
    folder = reference(name) if name == "census" else tmp_path / "run"
    if name == "finetune":
        recipe(
            name, *tiny_llama.flags(tmp_path / "base"), "--train_steps=1", f"--model_dir={folder}"
        )
    flags = "--mode=export", f"--model_dir={folder}", f"--export_dir={tmp_path}/volume"
    said, listed = on_volume("16k", name, *flags)
    assert f"Cannot write to {tmp_path}/volume: No space left" in said
    assert "Traceback" not in said and listed == ["status 1"]


@pytest.mark.slow
def test_a_full_tfds_cache_is_named(on_volume, tmp_path, monkeypatch):
    row = "39, Private, 77516, HS-grad, 9, Divorced, Sales, Unmarried, White, Male, 0, 0, 40, Cuba"
    (tmp_path / "census").mkdir()
    for name in ("adult.data", "adult.test"):
        (tmp_path / "census" / name).write_text(f"{row}, <=50K\n" * 500)
    monkeypatch.setenv("RECIPES_RAW_DATA", str(tmp_path))
    flags = f"--data_dir={tmp_path}/volume", f"--model_dir={tmp_path}/run"
    said, listed = on_volume("64k", "census", *flags)
    assert f"Cannot write to {tmp_path}/volume: No space left" in said
    assert "--data_dir" in said and "Traceback" not in said and "status 1" in listed


def test_a_new_volume_counts_as_empty_and_a_failed_export_keeps_the_last(tmp_path):
    (tmp_path / "lost+found").mkdir()
    with exports.replacing(tmp_path) as scratch:
        (scratch / "weights").write_text("1")
    with pytest.raises(UserError, match="--export_dir"), exports.replacing(tmp_path) as scratch:
        (scratch / "weights").write_text("2")
        raise RuntimeError("I/O error: No space left on device (os error 28)")
    assert (tmp_path / "weights").read_text() == "1"
