"""Runs Python, with these arguments, on the stand-in."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.standin import build

with tempfile.TemporaryDirectory() as folder:
    environ = os.environ | build(Path(folder)) | {"RECIPES_LOCK_DIR": folder}
    environ["FAKE_GPUS"] = os.environ.get("FAKE_GPUS", environ["FAKE_GPUS"])
    sys.exit(subprocess.run([sys.executable, *sys.argv[1:]], env=environ).returncode)
