import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def fork_server():
    command = [sys.executable, Path(__file__).with_name("fork_server.py")]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as server:
        yield server


@pytest.fixture
def launched(fork_server, tmp_path):
    """Runs `python -m common.launch WORDS` in a new process, without importing TensorFlow again."""

    def run(*words, status=0, cwd=tmp_path, **variables):
        cwd.mkdir(exist_ok=True)
        request = [["--gpus=0", *map(str, words)], str(cwd), variables]
        print(json.dumps(request), file=fork_server.stdin, flush=True)
        ending = int(fork_server.stdout.readline())
        out, err = ((cwd / name).read_text() for name in (".out", ".err"))
        assert ending == status, err
        return subprocess.CompletedProcess(words, ending, out, err)

    return run
