"""A launched script cannot tell that it was not started by `python SCRIPT`."""

import pytest

from common.base.errors import UserError
from common.launch import command_line
from tests.support import python

RUN = "import sys; from common.launch import program; program.Program(sys.argv[1:]).run()"
PRELUDE = """\
import atexit, os, pickle, signal, sys
import helper

class Config: pass

print(sys.argv, __name__, __file__, sys.path[0], os.getcwd(), helper.NAME)
atexit.register(lambda: print(pickle.loads(pickle.dumps(Config())).__class__))
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", 0),
        ("sys.exit(7)", 7),
        ("sys.exit('bad input')", 1),
        ("helper.fail()", 1),
        ("def (", 1),
        ("os.kill(os.getpid(), signal.SIGINT)", -2),
        ("os.kill(os.getpid(), signal.SIGTERM)", -15),
        ("import common; print(common.NAME)", 0),
    ],
)
def test_arguments_folder_tracebacks_and_status_are_the_scripts_own(tmp_path, ending, status):
    folder = tmp_path / "my code"
    folder.mkdir()
    (folder / "helper.py").write_text("NAME = 'helper'\ndef fail(): 1 / 0\n")
    (folder / "common.py").write_text("NAME = 'a common of its own'\n")
    (folder / "train.py").write_text(PRELUDE + ending)
    argv = ("my code/train.py", "--gpus=9", "two words")
    plain, launched = python(*argv, cwd=tmp_path), python("-c", RUN, *argv, cwd=tmp_path)
    assert plain.returncode == launched.returncode == status
    assert (launched.stdout, launched.stderr) == (plain.stdout, plain.stderr)


@pytest.mark.parametrize("module", ["tool", "tool.steps.train"])
def test_a_module_runs_as_with_python_m(tmp_path, module):
    (tmp_path / "tool/steps").mkdir(parents=True)
    (tmp_path / "tool/__init__.py").write_text("NAME = 'tool'; print('imported')")
    source = "import sys; print(sys.argv, sys.path[0], __name__, __file__, __spec__.name, NAME)"
    (tmp_path / "tool/__main__.py").write_text("from . import NAME; " + source)
    (tmp_path / "tool/steps/train.py").write_text("from .. import NAME; " + source)
    words = ("-m", module, "-m", "--gpus=9")
    plain = python(*words, cwd=tmp_path)
    launched = python("-m", "common.launch", "--gpus", "0", *words, cwd=tmp_path)
    assert plain.returncode == launched.returncode == 0, launched.stderr
    assert launched.stdout == plain.stdout


def test_our_flags_end_where_the_script_begins():
    words = ["launch", "--gpus", "2", "--noxla", "-intra", "3", "a.py", "--gpus=7", "--help"]
    settings, argv = command_line.parse(words, "")
    assert (settings.gpus, settings.xla, settings.intra_op_parallelism_threads) == ("2", False, 3)
    assert argv == ["a.py", "--gpus=7", "--help"]
    with pytest.raises(UserError, match="Name a script"):
        command_line.parse(["launch", "--gpus=1"], "")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.py", "Cannot read the script"),
        ("a.ipynb", "devices.setup()"),
        ("-m json.absent", "no such module"),
        ("-m", "Name a script or a module"),
    ],
)
def test_what_is_no_script_is_refused(name, message):
    done = python("-m", "common.launch", *name.split())
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
