"""Starts a job on the remote host, or finds it there, and follows it to its end."""

import importlib.util
import os
import time

from common.base import console, mirrored, ssh
from common.base.errors import UserError
from common.jobs import connection, consent, packages, streams, sync_state
from common.jobs.mirror import Mirror
from common.jobs.plan import Job, Plan
from common.jobs.remote.agent import Agent, JobState

_FETCH_SECONDS = 3
# Every job imports these.
_MODULES = ("tensorflow", "absl", "filelock", "lazy_loader", "pynvml", "tqdm")


def run(job: Job) -> int:
    """Returns the job's exit status."""
    if os.getcwd() == "/":
        raise UserError("--run_on cannot send files from /. Change to your project's folder.")
    host = ssh.Host.parse(job.host, "run_on")
    session = None
    try:
        with connection.opened(host, job.python, packages.python_version(job.tf_version)) as remote:
            session = _Session(job, remote)
            return session.run()
    except connection.Dropped:
        lost = f"The connection to {host.name} was lost"
        if not (session and session.may_have_started):
            raise UserError(f"{lost} before the job started. Run the same command again.") from None
        if session.terminal.stop_is_pending:
            lost += " before the request to stop reached it"
        raise UserError(
            f"{lost}. The job keeps running.\nTo attach again: {job.resume_command}"
        ) from None


class _Session:
    def __init__(self, job: Job, remote: connection.Connection):
        self._job, self._remote, self._host = job, remote, remote.host.name
        name = sync_state.digest(sync_state.machine_id(), os.getcwd())
        self._workspace = remote.call(Agent.open, name, _MODULES)
        self._check_tools()
        self._answers = consent.Answers(self._host)
        self._mirror = Mirror(remote, self._workspace, self._answers)
        self.terminal = streams.Streams(remote, self._workspace["root"])
        self.may_have_started = False

    def _check_tools(self) -> None:
        if not self._workspace["has_rsync"]:
            raise UserError(
                f"{self._host} has no rsync in its PATH.\nInstall it there with `sudo apt install "
                "rsync`, or without root access with `conda install -c conda-forge rsync`."
            )
        if self._job.python and self._workspace["missing"]:
            raise UserError(
                f"--remote_python={self._job.python} on {self._host} lacks "
                f"{', '.join(self._workspace['missing'])}.\nInstall this project with its pip, or "
                "leave the flag out to have an environment built."
            )

    def run(self) -> int:
        job, terminal = self._job, self.terminal
        with self._mirror.state.locked():  # Of two commands at once, the second finds the job.
            if found := self._remote.call(Agent.find, job.key):
                state = "is still running. Attaching to it" if found["running"] else "has ended"
                console.say(f"This command's job on {self._host} {state}; nothing new is started.")
            else:
                found = self._start(self._send())
            self.may_have_started = True
            terminal.attach(job.key, found["input_taken"])
        with terminal.forwarding_signals(), self._mirror.keeping_private():
            self._follow(found["began"])
        if terminal.status is None:
            raise UserError(
                f"The job on {self._host} was cut off, perhaps because that machine restarted. "
                f"Its files have been fetched.\nTo start it again: {job.resume_command}"
            )
        return terminal.status if terminal.status >= 0 else 128 - terminal.status

    def _send(self) -> Plan:
        job, mirror = self._job, self._mirror
        with mirror.keeping_private():
            mirror.fetch()
        root = self._workspace["root"]
        plan = Plan(job, root, lambda paths: self._remote.call(Agent.existing, paths))
        consent.settle_untracked(
            plan.selection, self._answers, bool(job.send), mirror.current_files()
        )
        consent.report_left_out(plan.selection)
        paths = mirror.changed_files(plan.selection)
        consent.check_size(paths, self._host, job.max_send_gb)
        mirror.send(paths, plan.selection, plan.roots)
        if not (job.python or self._workspace["has_ensurepip"]):
            self._send_pip()
        return plan

    def _send_pip(self) -> None:
        if (pip := importlib.util.find_spec("pip")) and pip.origin:
            options = ["--recursive", "--delete", "--exclude=__pycache__"]
            target = f"{self._host}:{self._workspace['folder']}/pip/"
            if error := self._remote.rsync([*options, os.path.dirname(pip.origin), target]):
                raise UserError(f"rsync could not send pip, so no job was started:\n{error}")

    def _start(self, plan: Plan) -> JobState:
        job = self._job
        variables = {
            **packages.keras_variables(),
            mirrored.ROOT: self._workspace["root"],
            "PYTHONUNBUFFERED": "1",
            "PYTHONPATH": ":".join(plan.python_path),
        }
        requirements = None if job.python else packages.requirements(plan.modules, job.tf_version)
        self.may_have_started = True
        with self.terminal.forwarding_signals():
            details = (plan.words, os.getcwd(), variables, requirements, streams.terminal_sizes())
            self._remote.call(Agent.start, job.key, *details)
            found = self._remote.call(Agent.find, job.key)
        assert found
        console.say(
            f"Running on {self._host}. If the connection drops, the same command attaches again."
        )
        return found

    def _follow(self, began: int) -> None:
        mirror, terminal = self._mirror, self.terminal
        due = time.monotonic() + _FETCH_SECONDS
        while not terminal.ended:
            terminal.exchange()
            if (now := time.monotonic()) > due and not terminal.ended:
                with mirror.state.locked(terminal.exchange):
                    mirror.fetch(began, while_waiting=terminal.exchange)
                # Large files are fetched less often, to take a tenth of the time at most.
                due = time.monotonic() + max(_FETCH_SECONDS, 9 * (time.monotonic() - now))
        with mirror.state.locked():
            mirror.fetch(began, ended=True)
            self._remote.call(Agent.forget)
        files, size = console.count(len(mirror.fetched), "file"), sum(mirror.fetched.values())
        console.say(f"Fetched {files} ({consent.readable_size(size)}) from {self._host}.")
        if unfetched := mirror.unfetched(began):
            console.warn(
                f"the job wrote {consent.some(unfetched)}, outside the working folder and the "
                f"paths that the command names. Those files stay on {self._host}, under "
                f"{self._workspace['root']}."
            )
