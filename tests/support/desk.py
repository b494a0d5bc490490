"""A laptop and a desktop with a real sshd, each in its own network namespace and home."""

import json
import os
import sys
import textwrap
from pathlib import Path

from tests.support import wait_until
from tests.support.sshd import start_sshd

# A job that moves to the desktop as a recipe does, and needs no TensorFlow there.
PRELUDE = '''\
import json, os, signal, sys, time
from pathlib import Path
from common.base import errors
from common.jobs import entry
with errors.reported():
    entry.for_recipe("job")

def wait_for(name):
    print("waiting for", name)
    while not (Path.home() / name).exists():
        time.sleep(0.02)

def train(run_id, step):
    """Writes what a recipe does."""
    Path("runs/job/checkpoints").mkdir(parents=True, exist_ok=True)
    Path("runs/job/run.json").write_text(json.dumps({"recipe": "job", "format": 3, "id": run_id}))
    Path(f"runs/job/checkpoints/step-{step}.npz").write_text(run_id)

with open(Path.home() / "starts", "a") as starts:
    print(os.getpid(), file=starts)
'''


class Desk:
    def __init__(self, hosts, folder):
        self.laptop, self.desktop = hosts
        self.home = folder / "desktop home"
        self.local = folder / "laptop"  # The desktop finds this empty.
        self.project = self.local / "my project"
        self.tools = folder / "tools"
        for path in (self.home, self.project, self.tools):
            path.mkdir(parents=True)
        self.environ = os.environ | {"HOME": str(self.local), "XDG_STATE_HOME": ""}
        self.environ["PATH"] = f"{self.tools}:{os.environ['PATH']}"
        self.flags = ["--run_on=root@desktop", f"--remote_python={sys.executable}"]

    def serve(self):
        self.sshd = start_sshd(
            self.desktop,
            self.tools,
            hiding=self.local,
            server="UseDNS no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            f'SetEnv "HOME={self.home}" CUDA_VISIBLE_DEVICES=-1\n',
            client="Port 2200\nLogLevel ERROR\nIdentityAgent none\nRequestTTY force\n",
            options="-oServerAliveInterval=3",  # A dropped connection is noticed sooner.
        )

    def write(self, files):
        for name, text in files.items():
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            (self.project / name).write_text(text)

    def script(self, body):
        self.write({"job.py": PRELUDE + textwrap.dedent(body)})

    def python(self, *arguments, **options):
        options = {"env": self.environ, "cwd": self.project, "process_group": 0, **options}
        return self.laptop.python(*arguments, **options)

    def start(self, *arguments, **options):
        return self.python("job.py", *self.flags, *arguments, **options)

    def finish(self, process, status=0, stdin=None):
        out, err = process.communicate(stdin, timeout=240)
        assert process.returncode == status, out + err
        return out, err

    def run(self, *arguments, status=0):
        return self.finish(self.start(*arguments), status)

    def jobs(self, *arguments, status=0):
        """Runs `python -m common.jobs`, from another folder than the project's."""
        return self.finish(self.python("-m", "common.jobs", *arguments, cwd=self.local), status)

    def states(self):
        return {job["name"]: job["state"] for job in json.loads(self.jobs("list", "--json")[0])}

    def wait_for_end(self, count=1):
        wait_until(lambda: len(list(self.home.glob(".tf-recipes/jobs/*/status"))) >= count)

    def release(self, name):
        (self.home / name).touch()

    def read(self, name):
        return (self.project / name).read_text()

    @property
    def starts(self):
        return [int(pid) for pid in (self.home / "starts").read_text().split()]

    @property
    def mirror(self):
        """The working folder in the latest job's snapshot."""
        roots = self.home.glob(".tf-recipes/jobs/*/files")
        root = max(roots, key=os.path.getmtime, default=self.home / "none")
        return Path(f"{root}{self.project}")
