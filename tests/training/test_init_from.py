import json
import shutil

import numpy as np
import pytest

from tests.support import SAMPLES, TINY, contents, newest_values

STILL = ("--train_steps=1", "--learning_rate=1e-12")  # So the weights stay the source's.


@pytest.fixture
def source(reference, tmp_path):
    return shutil.copytree(reference("shakespeare"), tmp_path / "source")


def test_new_characters_join_the_old_which_keep_their_weights(recipe, source, tmp_path):
    (tmp_path / "new.txt").write_text("Zoë had a 🦊.\n" * 40)
    before, new = contents(source), tmp_path / "new"
    flags = [f"--data={tmp_path}/new.txt", f"--model_dir={new}", "--batch_size=3", "--length=3"]
    log = recipe("shakespeare", f"--init_from={source}", *flags, *STILL).err
    assert "Adding 3 new characters: 'Zë🦊'" in log
    assert contents(source) == before
    saved = json.loads((new / "run.json").read_text())["settings"]
    assert (saved["rnn_units"], saved["seq_length"], saved["batch_size"]) == (16, 12, 3)
    old, grown = newest_values(source), newest_values(new)
    for name in (name for name in old if name.startswith("model/")):
        np.testing.assert_allclose(grown[name][*map(slice, old[name].shape)], old[name], atol=1e-9)
    assert (
        len(grown["model/embedding/embeddings.0"]) == len(old["model/embedding/embeddings.0"]) + 3
    )
    assert [value for name, value in grown.items() if "iteration" in name] == [1]

    shutil.rmtree(source)  # The new run stands by itself.
    log = recipe("shakespeare", f"--init_from={source}", *flags, "--train_steps=2").err
    assert "from step 1." in log


@pytest.mark.slow
def test_a_chatbot_keeps_its_subwords_and_says_what_they_lack(recipe, reference, tmp_path):
    source = reference("chatbot")
    (tmp_path / "new.tsv").write_text((SAMPLES / "dialogues.tsv").read_text().replace("tea", "茶"))
    flags = [f"--data={tmp_path}/new.tsv", f"--model_dir={tmp_path}/new", "--beam_width=1"]
    assert "茶" in recipe("chatbot", f"--init_from={source}", *flags, *STILL).err.split("Train")[0]
    tokenizer = "assets/tokenizer.model"
    assert (tmp_path / "new" / tokenizer).read_bytes() == (source / tokenizer).read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rnn_units=17"], "was trained with --rnn_units=16, not 17"),
        (["--model_dir={source}", "--clean"], "is never changed"),
        (["--model_dir={source}/inside"], "is never changed"),
        (["--init_from={source}/assets"], "holds no trained run"),
        (["--init_from={census}", "--embedding_dim=8"], "a run of census, does not fit"),
    ],
)
def test_what_cannot_start_from_a_run_is_refused(
    recipe, reference, source, tmp_path, flags, message
):
    before = contents(source)
    flags = [flag.format(source=source, census=reference("census")) for flag in flags]
    usual = [TINY["shakespeare"][0], "--batch_size=2", f"--model_dir={tmp_path}/new"]
    assert message in recipe("shakespeare", f"--init_from={source}", *usual, *flags, status=1).err
    assert contents(source) == before
    assert not contents(tmp_path / "new")


def test_a_run_that_has_begun_is_not_silently_resumed_instead(recipe, reference, source):
    flags = [f"--init_from={reference('shakespeare')}", f"--model_dir={source}"]
    assert "choose another --model_dir" in recipe("shakespeare", *flags, status=1).err
