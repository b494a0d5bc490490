"""--run_on with real recipes and scripts."""

import json
import os
import shutil
import signal
import zipfile

import pytest

from tests.support import (
    ROOT,
    SAMPLES,
    TINY,
    assert_same_losses,
    checkpoints,
    read_until,
    results,
    tiny_llama,
)

pytestmark = pytest.mark.slow

KERAS_SCRIPT = """\
import sys
import keras
import numpy as np

x = np.loadtxt(sys.argv[1], ndmin=2)
model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(x, 2 * x, epochs=2, verbose=0, callbacks=[keras.callbacks.CSVLogger("log.csv")])
model.save("model.keras")
print(sys.argv[2])
"""


@pytest.fixture
def no_tensorflow_on_the_laptop(desk):
    blocked = desk.local / "blocked"
    blocked.mkdir()
    for name in ("tensorflow", "keras"):
        (blocked / f"{name}.py").write_text("raise SystemExit('imported on the laptop')")
    desk.environ["PYTHONPATH"] = f"{blocked}:{ROOT}"


def test_a_lone_recipe_stops_resumes_and_leaves_a_run_that_opens_here(desk, recipe, reference):
    shutil.copy(ROOT / "recipes/shakespeare.py", desk.project)
    data = shutil.copy(SAMPLES / "fables.txt", desk.local / "my fables.txt")
    flags = [*TINY["shakespeare"], f"--data={data}", "--noxla"]
    desk.write({".gitignore": "runs/", "flags": "\n".join([*flags, *desk.flags])})
    command, run = ("shakespeare.py", "--flagfile=flags"), desk.project / "runs/shakespeare"

    process = desk.python(*command, "--train_steps=999999")
    read_until(process.stderr, "Weights on")
    os.killpg(process.pid, signal.SIGINT)
    _, err = desk.finish(process, 130)
    assert f"Saved step {int(checkpoints(run)[-1].name[5:13])} on SIGINT" in err
    assert "--run_on=root@desktop" in err and "tf-recipes/jobs" not in err

    out, _ = desk.finish(desk.python(*command, "--train_steps=20", "--clean"))
    assert "Step 20 of 20" in out
    assert_same_losses(run, reference("shakespeare"))
    # The run remembers its data by the path that it has here, and finds it on either machine.
    here = recipe("shakespeare", "--mode=eval", f"--model_dir={run}").json
    out, _ = desk.finish(desk.python("shakespeare.py", "--mode=eval", *desk.flags))
    assert here["loss"] == pytest.approx(json.loads(out)["loss"], abs=1e-4)
    assert here["loss"] == pytest.approx(results(run)["test"]["loss"], abs=1e-4)


def test_a_base_model_in_a_folder_goes_along_and_the_run_opens_here(desk, recipe):
    data = shutil.copy(SAMPLES / "faq.csv", desk.local)
    flags = *tiny_llama.flags(desk.local / "llama"), f"--data={data}", "--train_steps=4", "--noxla"
    flags = *flags, "--hold_out=always"
    shutil.copy(ROOT / "recipes/finetune.py", desk.project)
    desk.finish(desk.python("finetune.py", *flags, *desk.flags))
    shutil.rmtree(desk.home / ".tf-recipes")
    run = desk.project / "runs/finetune"
    here = recipe("finetune", "--mode=eval", f"--model_dir={run}").json
    assert here["loss"] == pytest.approx(results(run)["test"]["loss"], abs=1e-4)
    out, _ = desk.finish(desk.python("finetune.py", "--mode=eval", *desk.flags))
    assert here["loss"] == pytest.approx(json.loads(out)["loss"], abs=1e-4)


def test_a_keras_script_runs_there_unedited_or_with_one_line(desk, no_tensorflow_on_the_laptop):
    desk.write({"train.py": KERAS_SCRIPT, "../x.txt": "1\n2\n3\n4\n"})
    launch = ("-m", "common.launch", *desk.flags, "--cpu_replicas=2", "train.py")
    out, err = desk.finish(desk.python(*launch, "../x.txt", "--run_on=its own"))
    assert out == "--run_on=its own\n" and "on CPU:0 + CPU:1" in err
    assert zipfile.is_zipfile(desk.project / "model.keras")
    assert len(desk.read("log.csv").splitlines()) == 3

    keywords = dict(flag[2:].split("=") for flag in desk.flags)
    line = f"from common import devices; devices.setup(**{keywords})\n"
    desk.write({"train.py": line + KERAS_SCRIPT})
    out, err = desk.finish(desk.python("train.py", desk.local / "x.txt", "it's"))
    assert out == "it's\n" and "Fetched 2 files" in err
    assert 'remote="ssh://root@desktop"' in desk.finish(desk.python("-c", line), 1)[1]


def test_a_script_and_its_sweep_need_none_of_the_recipes_packages(desk):
    blocked = "pyarrow sklearn matplotlib pydantic yaml tensorboard tensorflow_datasets tokenizers"
    blocked += " jinja2 pandas scipy huggingface_hub pooch openpyxl starlette safetensors gguf"
    (desk.home / "blocked").mkdir()
    for name in blocked.split():
        (desk.home / f"blocked/{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    desk.write({"train.py": KERAS_SCRIPT, "x.txt": "1\n2\n3\n4\n"})
    flags = (*desk.flags, f"--env=PYTHONPATH={desk.home}/blocked", "--resume")
    desk.finish(desk.python("-m", "common.sweep", *flags, "train.py", "x.txt", "a"))
    (run,) = desk.project.glob("runs/train-sweep/*/")
    assert results(run)["finished"] and list(run.glob("checkpoints/fit-1/*.npz"))


def test_a_sweep_runs_there(desk, no_tensorflow_on_the_laptop):
    data = shutil.copy(SAMPLES / "orders.csv", desk.local)
    flags = [*TINY["census"][1:], f"--data={data}", "--noxla", "--train_steps=5"]
    sweep = ("-m", "common.sweep", "census", *flags, "--dropout=0", "--dropout=0.5", *desk.flags)
    out, _ = desk.finish(desk.python(*sweep))
    for place, line in enumerate(out.splitlines()[1:], 1):
        rank, _, loss, *_, name = line.split()
        assert rank == str(place)
        saved = results(desk.project / "runs/census-sweep" / name)
        assert float(loss) == pytest.approx(saved["validation"]["loss"], abs=1e-4)
    assert len(out.splitlines()) == 3


def test_a_keras_2_script_runs_there_on_keras_2(desk, no_tensorflow_on_the_laptop):
    script = (ROOT / "tests/launch/scripts/keras2_lstm.py").read_text()
    desk.write({"train.py": script})
    desk.environ["TF_USE_LEGACY_KERAS"] = "1"
    out, _ = desk.finish(desk.python("-m", "common.launch", *desk.flags, "train.py"))
    assert "'loss'" in out
