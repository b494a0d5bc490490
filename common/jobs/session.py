"""Starts a job on the other machine or finds it there, and follows it to its end."""

import importlib.util
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from common.base import console, mirrored
from common.base.errors import UserError
from common.jobs import job as jobs, ledger, link, packages, streams
from common.jobs.far.agent import Agent, Found
from common.jobs.mirror import Mirror, shown

FETCH_SECONDS = 3
_MODULES = ("tensorflow", "absl", "filelock", "pynvml", "tqdm")  # Every job imports these.


def run(job: jobs.Job) -> int:
    """Returns the job's exit status."""
    if os.getcwd() == "/":
        raise UserError("--run_on sends the working folder, which is /. Change to your project's.")
    with link.opened(job.host, job.python) as line:
        session = _Session(job, line)
        try:
            return session.run()
        except link.Dropped:
            raise UserError(session.after_a_drop()) from None


class _Session:
    def __init__(self, job: jobs.Job, line: link.Link):
        self._job, self._link, self._host = job, line, line.host
        self._streams: streams.Streams | None = None  # Once there may be a job.

    def run(self) -> int:
        job, line = self._job, self._link
        name = jobs.digest(ledger.machine_id(), os.getcwd())
        self._place = line.call(Agent.open, name, _MODULES)
        self._check_tools()
        self._mirror = Mirror(line, self._place)
        terminal = streams.Streams(line, self._place["root"])
        with self._mirror.ledger.held():  # Of two commands at once, the second finds the job.
            if found := line.call(Agent.find, job.key):
                state = "is still running. Attaching to it" if found["running"] else "has ended"
                console.say(f"This command's job on {self._host} {state}; nothing new is started.")
            else:
                found = self._start(terminal)
            self._streams = terminal
            terminal.attach(job.key, found["taken"])
        with terminal.taking_signals():
            self._follow(terminal, found["began"])
        if terminal.status is None:
            raise UserError(
                f"The job on {self._host} was cut off, as by a restart of that machine. Its files "
                f"are fetched.\nTo start it again: {job.again}"
            )
        return terminal.status if terminal.status >= 0 else 128 - terminal.status

    def _check_tools(self) -> None:
        if not self._place["has_rsync"]:
            raise UserError(
                f"{self._host} has no rsync in its PATH.\nInstall it there, as with `sudo apt "
                "install rsync`, or with no root by `conda install -c conda-forge rsync`."
            )
        if self._job.python and self._place["missing"]:
            raise UserError(
                f"--remote_python={self._job.python} on {self._host} lacks "
                f"{', '.join(self._place['missing'])}.\nInstall this project with its pip, or "
                "leave the flag out to have an environment built."
            )

    def _start(self, terminal: streams.Streams) -> Found:
        job, line, mirror, root = self._job, self._link, self._mirror, self._place["root"]
        mirror.fetch()
        plan = jobs.plan(job, root, lambda paths: line.call(Agent.existing, paths))
        paths = mirror.to_send(plan.selection)
        for why, left in plan.selection.left_out().items():
            console.say(f"Leaving out ({why}): {_some(left)}")
        self._announce(paths)
        mirror.send(paths, plan.selection, plan.roots)
        self._send_packages(plan.library, "library")
        requirements = None if job.python else packages.requirements(plan.modules)
        pip = importlib.util.find_spec("pip")
        if requirements and not self._place["has_ensurepip"] and pip and pip.origin:
            self._send_packages([Path(pip.origin).parent], "spare")

        inner = [os.path.abspath(path) for path in os.getenv("PYTHONPATH", "").split(":") if path]
        variables = {
            mirrored.ROOT: root,
            "PYTHONUNBUFFERED": "1",
            "PYTHONPATH": ":".join(root + path for path in inner if path in plan.selection.folders),
        }
        self._streams = terminal
        with terminal.taking_signals():
            start = (plan.words, os.getcwd(), variables, requirements, streams.terminals())
            line.call(Agent.start, job.key, *start)
            found = line.call(Agent.find, job.key)
        assert found
        console.say(f"Running on {self._host}. If the line drops, the same command attaches again.")
        return found

    def _announce(self, paths: list[str]) -> None:
        sizes = {path: os.path.getsize(path) for path in paths}
        size = sum(sizes.values())
        amount = f"{console.count(len(paths), 'file')} ({_size(size)})"
        if size > self._job.max_send_gb * 1e9:
            largest = _some(sorted(paths, key=sizes.__getitem__, reverse=True), 3)
            question = f"This would send {amount} to {self._host}. The largest: {largest}."
            if not (sys.stdin and sys.stdin.isatty() and _agrees(question)):
                raise UserError(
                    f"{question}\nNothing was sent. List what the job does not need in .gitignore, "
                    f"or allow it with --max_send_gb={size // 10**9 + 1}."
                )
        console.say(f"Sending {amount} to {self._host}.")

    def _send_packages(self, folders: Sequence[Path], name: str) -> None:
        target = f"{self._link.host}:{self._place['folder']}/{name}/"
        options = ["--recursive", "--delete", "--exclude=__pycache__", "--exclude=.*"]
        if complaint := self._link.rsync([*options, *map(str, folders), target]):
            raise UserError(f"rsync could not send everything, so nothing started:\n{complaint}")

    def _follow(self, terminal: streams.Streams, began: int) -> None:
        mirror, due = self._mirror, time.monotonic() + FETCH_SECONDS
        while not terminal.ended:
            terminal.exchange()
            if (now := time.monotonic()) > due and not terminal.ended:
                with mirror.ledger.held(terminal.exchange):
                    mirror.fetch(began, meanwhile=terminal.exchange)
                # Large files are fetched less often, and take a tenth of the time at most.
                due = time.monotonic() + max(FETCH_SECONDS, 9 * (time.monotonic() - now))
        with mirror.ledger.held():
            mirror.fetch(began, ended=True)
            self._link.call(Agent.forget)
        files, size = console.count(len(mirror.fetched), "file"), sum(mirror.fetched.values())
        console.say(f"Fetched {files} ({_size(size)}) from {self._host}.")
        if strays := mirror.strays(began):
            console.warn(
                f"the job wrote {_some(strays)}, outside the working folder and the paths that "
                f"the command names. That stays on {self._host}, under {self._place['root']}."
            )

    def after_a_drop(self) -> str:
        lost = f"The connection to {self._host} was lost"
        if not self._streams:
            return f"{lost} before the job started. Run the same command again."
        still = ", before the request to stop got there" if self._streams.stop_is_pending else ""
        return f"{lost}{still}. The job goes on without it.\nTo attach again: {self._job.again}"


def _agrees(question: str) -> bool:
    print(f"{console.printable(question)} Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _some(paths: Sequence[str], most: int = 6) -> str:
    more = f" and {len(paths) - most:,} more" if len(paths) > most else ""
    return ", ".join(map(shown, paths[:most])) + more


def _size(size: int) -> str:
    units = [(10**9, "GB"), (10**6, "MB"), (10**3, "kB")]
    return next((f"{size / n:,.1f} {unit}" for n, unit in units if size >= n), f"{size} bytes")
