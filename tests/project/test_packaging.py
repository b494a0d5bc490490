import os
import shutil
import subprocess
import sys

import pytest
import requests

from common.base.errors import UserError
from tests.support import ROOT, TINY, python, results, tiny_bert, tiny_llama
from tests.support.serving import url_of
from tools.new_recipe import create

pytestmark = pytest.mark.slow

KERAS_SCRIPT = """\
import keras
model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(keras.ops.ones([4, 1]), keras.ops.ones([4, 1]), verbose=0)
print(model.distribute_strategy.num_replicas_in_sync)
"""


@pytest.fixture
def checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "cache")
    shutil.copytree(
        ROOT,
        tmp_path / "checkout",
        ignore=lambda folder, names: (
            ignored(folder, names) | ({"runs"} if folder == str(ROOT) else set())
        ),
    )
    return tmp_path / "checkout"


def succeed(*command, **options):
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, env=environ, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_an_installed_copy_and_lone_recipe_files_train_anywhere(checkout, tmp_path):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "all"]):
        succeed("git", *step, cwd=checkout)
    succeed(sys.executable, "-m", "venv", tmp_path / "env")
    fresh = tmp_path / "env/bin/python"
    succeed(fresh, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, f"git+file://{checkout}")
    (wheel,) = tmp_path.glob("*.whl")
    succeed(fresh, "-m", "pip", "install", "-c", ROOT / "requirements.txt", wheel)
    shutil.rmtree(checkout)

    work = tmp_path / "work"
    (work / "data").mkdir(parents=True)
    (work / "data.py").write_text("raise SystemExit('this is not ours to import')")
    brief = ["--train_steps=2", "--noxla"]
    census = [*TINY["census"], *brief]
    succeed(fresh, "-m", "recipes.census", *census, cwd=work)
    assert results(work / "runs/census")["step"] == 2
    succeed(fresh, "-m", "common.sweep", "census", *census, "--seed=1", "--seed=2", cwd=work)
    assert results(work / "runs/census-sweep/seed=2")["step"] == 2
    (work / "train.py").write_text(KERAS_SCRIPT)
    launched = succeed(fresh, "-m", "common.launch", "--cpu_replicas=2", "train.py", cwd=work)
    assert launched == "1\n"
    tiny = TINY | {"finetune": tiny_llama.flags(tmp_path / "llama")}
    tiny["classify"] = tiny_bert.flags(tmp_path / "bert")
    for name, flags in tiny.items():
        shutil.copy(ROOT / f"recipes/{name}.py", work / f"my_{name}.py")
        builtin = ["--data=builtin", *(["--label=income_bracket"] if name == "census" else [])]
        succeed(fresh, f"my_{name}.py", *flags, *builtin, *brief, cwd=work)
        assert results(work / f"runs/my_{name}")["step"] == 2
    serve = [fresh, "my_chatbot.py", "--mode=serve", "--port=0"]
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": ""}, "text": True}
    with subprocess.Popen(serve, stderr=subprocess.PIPE, **options) as server:
        try:
            assert "chat.js" in requests.get(url_of(server), proxies={"http": ""}, timeout=60).text
        finally:
            server.kill()
    shutil.rmtree(tmp_path / "env")


def test_a_new_recipe_has_a_target_and_passes_its_test(checkout):
    create("mine", "template", checkout)
    create("yours", "census", checkout)
    with pytest.raises(UserError, match="exists"):
        create("mine", "chatbot", checkout)
    assert "-m recipes.mine --seed=1" in succeed(
        "make", "-n", "train-mine", "ARGS=--seed=1", cwd=checkout
    )
    tests = [f"tests/recipes/test_{name}.py" for name in ("mine", "yours")]
    assert "2 passed" in python("-m", "pytest", *tests, cwd=checkout).stdout


@pytest.mark.parametrize(
    "name", ["`touch ran`", "$(touch ran)", "$(shell touch ran)", '"; touch ran; "']
)
def test_a_recipe_name_stays_text(checkout, name):
    command = ["make", "new-recipe", f"NAME={name}", f"PY={sys.executable}", "ENV="]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    assert "Python can import" in done.stderr and not (checkout / "ran").exists()
