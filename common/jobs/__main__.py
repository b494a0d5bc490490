"""Manages the jobs that --run_on and --submit have started from this machine.

    python -m common.jobs list [--json]   Lists them, the oldest first.
    python -m common.jobs logs NAME       Prints all that a job has written, also after it ended.
    python -m common.jobs attach NAME     Follows it and fetches its files. Ctrl-\\ detaches.
    python -m common.jobs stop NAME       Stops it as Ctrl-C does, and fetches its files.
    python -m common.jobs fetch NAME      Fetches the files that it has written so far.
    python -m common.jobs remove NAME     Deletes the log and the remote files of a fetched job.

See docs/jobs.md.
"""

import datetime
import itertools
import json
import os
import sys
from collections.abc import Sequence

from common.base import arguments, console, errors
from common.base.errors import UserError
from common.jobs import records, session, streams
from common.jobs.connection import Connection
from common.jobs.records import Record
from common.jobs.remote.agent import ACTIVE, MISSING, JobState


def main() -> None:
    console.tolerate_any_text()
    with errors.reported():
        match sys.argv[1:]:
            case words if arguments.wants_help(words):
                print(__doc__.strip())
            case [] | ["list"]:
                _print_table(_rows())
            case ["list", "--json"] | ["--json", "list"] | ["--json"]:
                print(json.dumps(_rows(), indent=2))
            case ["logs" | "attach" | "stop" | "fetch" | "remove" as action, name]:
                record = records.named(name)
                with session.connected(record) as remote:
                    status = _act(action, remote, record)
                sys.stdout.flush()
                sys.exit(status)
            case _:
                raise UserError(f"That is not one of the commands.\n{__doc__.strip()}")


def _act(action: str, remote: Connection, record: Record) -> int:
    state = session.state_of(remote, record)["state"]
    if action == "remove":
        if not (record.fetched or state == MISSING):
            raise UserError(
                f"Job {record.name} is {state}, and its results have not been fetched. First run: "
                + record.command_to("stop" if state in ACTIVE else "fetch")
            )
        session.remove(remote, record)
        return 0
    if state == MISSING:
        raise session.missing(remote, record)
    if action == "logs":
        streams.print_log(remote, record)
        return 0
    if not os.path.isdir(record.folder):
        raise UserError(
            f"The working folder of job {record.name}, {record.folder}, no longer exists. Create "
            "it again, so that the job's files can be fetched into it."
        )
    os.chdir(record.folder)
    if action == "attach":
        session.warn_of_changes(record)
        return session.follow(remote, record)
    if action == "stop" and state in ACTIVE:
        session.follow(remote, record, stop=True)
    else:
        session.fetch(remote, record)
    console.say(f"Job {record.name}: {record.state or state}. Its folder is {record.folder}.")
    return 0


def _rows() -> list[dict[str, object]]:
    """Logs in once to each host that has a job that is not known to have ended."""
    every = records.every()
    states: dict[str, JobState] = {}
    unknown = sorted((record for record in every if not record.state), key=lambda r: r.host)
    for host, group in itertools.groupby(unknown, lambda record: record.host):
        jobs = list(group)
        try:
            with session.connected(jobs[-1]) as remote:
                states |= {record.id: session.state_of(remote, record) for record in jobs}
        except UserError as error:
            console.warn(f"the state of the jobs on {host} is unknown. {error}")
    return [
        {
            "name": record.name or record.id,
            "state": job["state"] if (job := states.get(record.id)) else record.state or "unknown",
            "status": record.status,
            "fetched": record.fetched,
            "host": record.host or "localhost",
            "scheduler": job["detail"] if job else "",
            "started": datetime.datetime.fromtimestamp(record.started).isoformat(" ", "seconds"),
            "folder": record.folder,
            "command": record.command,
        }
        for record in every
    ]


def _print_table(rows: Sequence[dict[str, object]]) -> None:
    if not rows:
        return console.say("No job has been started from this machine with --run_on or --submit.")
    table = [["NAME", "STATE", "FETCHED", "HOST", "STARTED", "COMMAND"]]
    for row in rows:
        note = f"status {row['status']}" if row["status"] else row["scheduler"]
        state = f"{row['state']} ({note})" if note else row["state"]
        fetched = "yes" if row["fetched"] else "no"
        cells = (row["name"], state, fetched, row["host"], row["started"], row["command"])
        table.append([console.printable(" ".join(str(cell).split())) for cell in cells])
    print(console.aligned(table))


if __name__ == "__main__":
    main()
