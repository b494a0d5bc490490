import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import read_until


class Parrot:
    """Starts parrot.py, and reads its logs."""

    name = "<i>my run"

    def __init__(self, folder):
        self.run = folder / self.name
        self.run.mkdir()
        (self.run / "run.json").write_text('{"recipe": "parrot", "data": "<b>crackers"}')
        script = Path(__file__).with_name("parrot.py")
        self.command = [script, "--mode=serve", f"--model_dir={self.run}", "--port=0"]
        self.process = None

    def start(self, *flags):
        command = [sys.executable, *self.command, *flags]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        self.log = read_until(self.process.stderr, "Serving")
        self.url = re.search(r" at (http://[^,]+)", self.log)[1]
        self.port = int(self.url.rpartition(":")[2])
        return self

    def stop(self):
        """Returns the rest of its stderr."""
        process, self.process = self.process, None
        if process:
            process.kill()
            return process.communicate()[1]

    def _lines(self, name):
        return (self.run / name).read_text().splitlines() if (self.run / name).exists() else []

    @property
    def questions(self):
        return [json.loads(line) for line in self._lines("questions")[1:]]  # The first warms it up.

    @property
    def slow_tokens(self):
        return len(self._lines("tokens"))


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "*")


@pytest.fixture
def parrot(tmp_path):
    """Not yet started."""
    bot = Parrot(tmp_path)
    yield bot
    bot.stop()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    bot = Parrot(tmp_path_factory.mktemp("parrot")).start()
    yield bot
    bot.stop()
