"""Starts a job, or finds that it has been started, and follows it to its end."""

import contextlib
import importlib.util
import os
import re
import signal
import time
from collections.abc import Iterator

from common.base import console, mirrored
from common.base.errors import UserError
from common.jobs import connection, packages, records, snapshot, streams
from common.jobs.connection import Connection
from common.jobs.fetching import Fetcher
from common.jobs.paths import is_inside, shown, shown_list
from common.jobs.plan import Job, Plan
from common.jobs.records import Record
from common.jobs.remote.agent import ENDED, MISSING, Agent, JobState
from common.jobs.remote.job_folder import Task

_STARTED = ("queued", "running")  # The states in which --detach returns.
_FETCH_SECONDS = 3
_STOP_SIGNALS = {0: signal.SIGINT, 30: signal.SIGTERM, 120: signal.SIGKILL}  # By seconds waited.


def run(job: Job) -> int:
    """Returns the job's exit status, or 0 if the user leaves it running."""
    if os.getcwd() == "/":
        raise UserError("A job cannot take its files from /. Change to your project's folder.")
    record = Record(
        host=job.host,
        folder=os.getcwd(),
        key=job.key,
        command=job.resume_command,
        python=job.python,
        python_version=packages.python_version(job.tf_version),
        model_dir=job.model_dir,
    )
    with connected(record) as remote:
        # Of two commands at once, the second one waits here, and then finds the job or its files.
        place, name = records.digest(job.host, record.folder), job.name or job.key
        with records.locked(place), records.locked(records.digest(name)):
            if found := _find(remote, job):
                record = found
                _say_found(remote, record)
            else:
                _start(remote, job, record)
        return follow(remote, record, job.detach)


@contextlib.contextmanager
def connected(record: Record) -> Iterator[Connection]:
    try:
        with connection.opened(record.host, record.python, record.python_version) as remote:
            yield remote
    except connection.Dropped:
        raise UserError(
            f"The connection to {record.host or 'the job'} was lost. Run the same command again. "
            "A job that has started keeps running, and is not started twice."
        ) from None


def state_of(remote: Connection, record: Record) -> JobState:
    job = remote.call(Agent.state, record.id)
    if job["state"] in ENDED and not record.state:
        record.update(state=job["state"], status=job["status"])
    return job


def _find(remote: Connection, job: Job) -> Record | None:
    """The job that this command started earlier, unless its results have been fetched."""
    for record in reversed(records.every()):
        is_same = record.key == job.key and job.name in ("", record.name) and not record.fetched
        if is_same and state_of(remote, record)["state"] != MISSING:
            return record
    return None


def _say_found(remote: Connection, record: Record) -> None:
    news = "has ended" if record.state else "is still running. Attaching to it"
    console.say(
        f"This command's job, {record.name} on {remote.name}, {news}; nothing new is started."
    )
    warn_of_changes(record)


def warn_of_changes(record: Record) -> None:
    if changed := snapshot.changed_files(record):
        console.warn(
            f"local files have changed since job {record.name} started: {shown_list(changed)}. "
            "The job has the earlier versions. To run the new ones, repeat the command after this "
            "job has ended, or give it another --job_name."
        )


def _start(remote: Connection, job: Job, record: Record) -> None:
    _check_tools(remote, job)
    others = [other for other in records.every() if not other.fetched]
    states = {o.id: state_of(remote, o)["state"] if o.host == job.host else o.state for o in others}
    abandoned = [o for o in others if o.key == job.key and states[o.id] == MISSING]
    for other in others:
        if states[other.id] != MISSING:
            _check_beside(job, other, has_ended=states[other.id] in ENDED)
    plan = Plan(job, remote.root(record.id), lambda paths: remote.call(Agent.existing, paths))
    snapshot.send(remote, record, plan)
    for other in abandoned:  # A copy that was cut off has now served as the basis of this one.
        remove(remote, other)
    if job.host and not (job.python or remote.about["has_ensurepip"]):
        _send_pip(remote)
    with records.locked("records"):
        for other in records.every():
            if job.name and other.name == job.name and other.id != record.id:
                other.name = records.unused_name(f"{job.name}.")
                other.save()
                console.say(f"The earlier job named {job.name} is now named {other.name}.")
        record.name = job.name or records.unused_name(f"{_stem(job)}-")
        record.save()
    remote.call(Agent.start, record.id, _task(job, record, plan, remote), connection.loader())


def _stem(job: Job) -> str:
    stem = job.script.parent.name if job.script.stem == "__main__" else job.script.stem
    return re.sub(r"\W", "_", stem[:50], flags=re.ASCII)


def _check_beside(job: Job, other: Record, has_ended: bool) -> None:
    """Refuses a job that conflicts with `other`, whose results have not all been fetched."""
    if not other.name:  # Its files were never all sent, so it has not started.
        return
    if other.name == job.name and not has_ended:
        raise UserError(
            f"A job named {job.name} was started with another command, and has not ended:\n  "
            f"{other.command}\nChoose another --job_name, or stop it: {other.command_to('stop')}"
        )
    if not (job.model_dir and other.model_dir == job.model_dir):
        return
    folder, sync_state = shown(job.model_dir), other.sync_state()
    written = (sync_state.target(p) for p, entry in sync_state.entries.items() if entry.fetched)
    if not (has_ended or job.starts_over) and any(is_inside(p, job.model_dir) for p in written):
        raise UserError(
            f"{folder} holds the unfinished run of job {other.name}, which this job would continue "
            f"from.\nChoose another --model_dir, or end that job first: {other.command_to('stop')}"
        )
    if other.host:
        console.warn(
            f"job {other.name} also uses {folder}, and its results have not been fetched, so this "
            "job does not see them. The run that is fetched second gets a folder of its own."
        )


def _check_tools(remote: Connection, job: Job) -> None:
    if not remote.about["has_rsync"]:
        raise UserError(
            f"{remote.name} has no rsync in its PATH.\nInstall it there with `sudo apt install "
            "rsync`, or without root access with `conda install -c conda-forge rsync`."
        )
    if job.host and job.python and (missing := remote.about["missing"]):
        raise UserError(
            f"--remote_python={job.python} on {remote.name} lacks {', '.join(missing)}.\n"
            "Install this project with its pip, or leave the flag out to have an environment built."
        )


def _send_pip(remote: Connection) -> None:
    if (pip := importlib.util.find_spec("pip")) and pip.origin:
        options = ["--recursive", "--delete", "--exclude=__pycache__"]
        if error := remote.rsync(
            [*options, os.path.dirname(pip.origin), remote.rsync_path("pip/")]
        ):
            raise UserError(f"rsync could not send pip, so no job was started:\n{error}")


def _task(job: Job, record: Record, plan: Plan, remote: Connection) -> Task:
    root, is_queued = remote.root(record.id), job.submit_options is not None
    variables = {"PYTHONUNBUFFERED": "1", **packages.keras_variables(), **job.variables}
    has_environment = job.python or not job.host
    deliver = f"from {__name__} import deliver; deliver({record.id!r})"
    return Task(
        name=record.name,
        words=plan.words,
        folder=root + record.folder,
        variables=variables | {mirrored.ROOT: root, "PYTHONPATH": ":".join(plan.python_path)},
        requirements=None
        if has_environment
        else packages.requirements(plan.modules, job.tf_version),
        terminals=[None] * 3 if job.detach or is_queued else streams.terminal_sizes(),
        has_input=not (job.detach or is_queued),
        submit_options=job.submit_options,
        gpus=job.gpus,
        afterwards=[] if job.host else ["-P", "-c", deliver],
    )


def deliver(job: str) -> None:
    """Fetches the files of a job that was queued from this machine. The job calls this last."""
    try:
        record = records.named(job)
        os.chdir(record.folder)
        with connected(record) as remote:
            Fetcher(remote, record).fetch(ended=True)
    except (UserError, OSError) as error:
        console.warn(f"the job's new files were not copied to the working folder. {error}")


def follow(remote: Connection, record: Record, detach: bool = False, stop: bool = False) -> int:
    """Shows the job's output and fetches its files. Returns its exit status, or 0 on detaching."""
    terminal = streams.Streams(remote, record, state_of(remote, record), not (detach or stop))
    fetcher, began, said = Fetcher(remote, record), time.monotonic(), ""
    stops, due = dict(_STOP_SIGNALS) if stop else {}, began + _FETCH_SECONDS
    if stop or (detach and terminal.job["state"] in _STARTED):
        terminal.skip_earlier_output()
    try:
        with terminal.forwarding_signals():
            while not terminal.ended:
                if stops and time.monotonic() - began >= min(stops):
                    terminal.send(stops.pop(min(stops)))
                if not (detach and terminal.job["state"] in _STARTED):
                    terminal.exchange()
                state = terminal.job["state"]
                if state in _STARTED and state != said and not stop:
                    detail = terminal.job["detail"] and f" ({terminal.job['detail']})"
                    console.say(f"Job {record.name} is {state} on {remote.name}{detail}.")
                    said = state
                if terminal.wants_to_leave or (detach and state in _STARTED):
                    console.say(f"To follow it: {record.command_to('attach')}")
                    return 0
                if (now := time.monotonic()) > due and state == "running":
                    fetcher.fetch(ended=False, while_waiting=terminal.exchange)
                    # Large files are fetched less often, to take a tenth of the time at most.
                    due = time.monotonic() + max(_FETCH_SECONDS, 9 * (time.monotonic() - now))
            job = fetch(remote, record, fetcher)
    except connection.Dropped:
        pending = " before the request to stop reached it" if terminal.stop_is_pending else ""
        raise UserError(
            f"The connection to {remote.name} was lost{pending}. The job keeps running.\n"
            f"To attach again, repeat the command, or run: {record.command_to('attach')}"
        ) from None
    return _exit_status(remote, record, job)


def fetch(remote: Connection, record: Record, fetcher: Fetcher | None = None) -> JobState:
    job, fetcher = state_of(remote, record), fetcher or Fetcher(remote, record)
    if job["state"] == MISSING:
        raise missing(remote, record)
    fetcher.fetch(ended=job["state"] in ENDED)
    fetcher.report()
    if job["state"] in ENDED:
        record.update(fetched=True)
    return job


def _exit_status(remote: Connection, record: Record, job: JobState) -> int:
    if (status := job["status"]) is not None:
        return status if status >= 0 else 128 - status
    if job["state"] == "stopped":
        return 128 + signal.SIGINT
    cause = (
        f"It has left the queue ({job['detail']})"
        if job["detail"]
        else "Its host may have restarted"
    )
    raise UserError(
        f"Job {record.name} on {remote.name} was cut off. {cause}. Its files have been fetched.\n"
        f"To start it again: {record.command}"
    )


def remove(remote: Connection, record: Record) -> None:
    remote.call(Agent.remove, record.id)
    record.delete()


def missing(remote: Connection, record: Record) -> UserError:
    return UserError(
        f"Job {record.name or record.id} is not on {remote.name}. It never started, or its folder "
        f"was deleted.\nTo forget it: {record.command_to('remove')}"
    )
