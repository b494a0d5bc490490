import json
import shlex
import shutil

import pytest

from tests.support import ROOT, SAMPLES, contents


@pytest.mark.slow
def test_a_stored_run_whose_data_is_now_read_differently_gets_a_way_on(recipe, tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-2/finetune", tmp_path / "run")
    # The earlier reader collapsed white space, so to it this is the file that it trained on.
    (tmp_path / "faq.csv").write_text((SAMPLES / "faq.csv").read_text().replace(" the ", "  the "))
    flags = [f"--pretrained={ROOT}/tests/fixtures/data/llama", f"--model_dir={folder}"]
    before = contents(folder)
    said = recipe("finetune", *flags, f"--data={tmp_path}/faq.csv", "--train_steps=2", status=1).err
    assert "line breaks" in said and contents(folder) == before
    recipe("finetune", *(word for word in shlex.split(said.splitlines()[-1]) if word[:2] == "--"))
    record = json.loads((tmp_path / "run-2/run.json").read_text())
    assert record["settings"]["init_from"] == str(folder)
