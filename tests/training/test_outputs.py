"""What a run writes: who can read it, what it replaces, and what TensorBoard shows."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from common import UserError
from common.base import exports, privacy
from tests.support import SAMPLES, TINY, contents, read_until, results


@pytest.fixture
def public():
    """A folder that all users can reach, which pytest's own is not."""
    before = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)
    os.umask(before)


def test_a_run_and_its_later_export_are_as_private_as_the_data(recipe, public):
    data = Path(shutil.copy(SAMPLES / "fables.txt", public))
    data.chmod(0o600)
    where = f"--model_dir={public}/run"
    recipe("shakespeare", *TINY["shakespeare"], f"--data={data}", "--train_steps=1", where)
    data.unlink()
    recipe("shakespeare", "--mode=export", where, f"--export_dir={public}/export")
    assert (public / "export/saved_model.pb").exists()
    assert [p for p in public.rglob("*") if p.stat().st_mode & 0o077 and p.name != ".lock"] == []
    assert privacy.current_mask() == 0o022


@pytest.mark.parametrize(
    ("folder", "file", "mode"),
    [(0o755, 0o644, 0o644), (0o755, 0o640, 0o640), (0o700, 0o644, 0o600), (0o755, 0o604, 0o600)],
)
@pytest.mark.parametrize("named", ["data", "data/file", "link"])
def test_new_files_have_the_readers_of_their_source(public, folder, file, mode, named):
    (public / "data").mkdir(folder)
    (public / "data/file").touch(file)
    (public / "link").symlink_to(public / "data/file")
    with privacy.as_private_as([public / named], public):
        (public / "made").touch()
    assert (public / "made").stat().st_mode & 0o777 == mode


def export(target, customizable=(), **files):
    with exports.replacing(target, customizable) as scratch:
        for name, text in files.items():
            (scratch / name).write_text(text)


def test_an_export_replaces_only_what_the_last_one_wrote(tmp_path):
    export(tmp_path, weights="1", stale="1", config="1")
    for name in ("notes", "config"):
        (tmp_path / name).write_text("mine")
    export(tmp_path, ["config"], weights="2", config="2")
    found = {path.name: content for path, content in contents(tmp_path).items()}
    assert found == {"weights": b"2", "notes": b"mine", "config": b"mine"}

    with pytest.raises(UserError, match="would overwrite notes"):
        export(tmp_path, weights="3", notes="3")
    assert (tmp_path / "weights").read_text() == "2"


def test_another_programs_saved_model_is_left_alone(recipe, reference, tmp_path):
    (tmp_path / "saved_model.pb").write_text("theirs")
    flags = ["--mode=export", f"--model_dir={reference('census')}", f"--export_dir={tmp_path}"]
    assert "holds something else" in recipe("census", *flags, status=1).err
    assert list(contents(tmp_path).values()) == [b"theirs"]


def test_tensorboard_gets_the_flags_and_the_final_scores(reference):
    folder = reference("template")
    events = EventAccumulator(str(folder / "events/hparams")).Reload()
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert (
        metadata.parse_session_start_info_plugin_data(content).hparams["filters"].number_value == 8
    )
    for tag, split in (("val_loss", "validation"), ("test_loss", "test")):
        (event,) = events.Tensors(tag)
        assert event.tensor_proto.float_val == pytest.approx([results(folder)[split]["loss"]])


@pytest.mark.slow
def test_scores_on_trained_pairs_are_not_called_validation_or_test(recipe, tmp_path):
    where = f"--model_dir={tmp_path}"
    outcome = recipe("chatbot", *TINY["chatbot"], "--hold_out=auto", "--train_steps=1", where)
    assert "  validation  " not in outcome.out + outcome.err
    assert (results(tmp_path)["validation"], results(tmp_path)["test"]) == ({}, {})
    assert results(tmp_path)["training_examples"]["loss"] > 0
    assert "no test split" in recipe("chatbot", "--mode=eval", where, status=1).err


ASK = """
import os, sys, urllib.request
import encodings.idna
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
os.setuid(int(sys.argv[1]))
print(opener.open("http://localhost:6006/data/runs", timeout=60).status)
"""


@pytest.mark.slow
def test_make_tensorboard_answers_only_its_owner(hosts, tmp_path):
    server = hosts[0].python("-m", "tools.show_runs", f"--logdir={tmp_path}")
    read_until(server.stderr, "Press CTRL+C")
    owner, other = (hosts[0].python("-c", ASK, user).communicate() for user in (0, 54321))
    assert owner[0] == "200\n"
    assert "Connection reset" in other[1] or "closed connection" in other[1]
