"""A GPU index that a script sets counts only the claimed GPUs, in the script and its children."""

import os

import pytest

from common.launch.guard.sitecustomize import translate
from tests.support import python

CLAIMED = ["GPU-aaaa", "GPU-bbbb"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *[("0", "a"), ("1", "b"), ("1, 0", "ba"), ("GPU-bb", "b"), ("0,-1,1", "a")],
        *[("", ""), ("-1", ""), ("none", "")],
        *[("5", "a"), ("3,0", "ba"), ("0,1,2,3", "ab"), ("GPU-another", "a")],
    ],
)
def test_a_value_selects_only_claimed_gpus(value, expected):
    assert translate(value, CLAIMED)[0] == [f"GPU-{letter * 4}" for letter in expected]
    assert translate(value, [])[0] == []


SCRIPT = """
import multiprocessing, os, subprocess, sys
NAME = "CUDA_VISIBLE_DEVICES"
SHOW = ["printenv", NAME]

def child(index):
    import setGPU
    os.environ[NAME] = index
    subprocess.run(SHOW)

if __name__ == "__main__":
    from common.launch.guard.sitecustomize import Guard
    guard = Guard(["GPU-aaaa", "GPU-bbbb"])
    guard.install()
    guard.export()
    os.environ.update({NAME: "1"})
    subprocess.run(SHOW)
    os.putenv(NAME, "0")
    subprocess.run(SHOW)
    subprocess.run(SHOW, env={**os.environ, NAME: "1"})
    os.system(f"{NAME}=0 printenv {NAME}")
    subprocess.run(["env", f"{NAME}=1", *SHOW])
    subprocess.run([sys.executable, "-c", "import train; train.child('0')"])
    for method in ("fork", "spawn"):
        process = multiprocessing.get_context(method).Process(target=child, args=["1"])
        process.start()
        process.join()
    subprocess.run(SHOW, env={"PATH": os.environ["PATH"]})
    del os.environ[NAME]
    subprocess.run(SHOW)
"""


def test_every_way_to_set_the_variable_is_translated(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = python("train.py", cwd=tmp_path)
    a, b = CLAIMED
    assert done.stdout.split() == [b, a, b, a, b, a, b, b, f"{a},{b}", f"{a},{b}"], done.stderr


def test_children_keep_their_own_sitecustomize(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("print('customized', flush=True)")
    child = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import setGPU'])"
    (tmp_path / "train.py").write_text(child)
    environ = os.environ | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{tmp_path}/site"}
    done = python("-m", "common.launch", "--gpus=0", tmp_path / "train.py", env=environ)
    assert done.stdout.split() == ["customized"] * 2 and "Error" not in done.stderr
