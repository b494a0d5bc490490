"""Gives a job its own copy of the files, without sending or storing unchanged data twice.

A file that an earlier job has in the same version becomes a hard link to that job's file. Shared
files are read-only, and `copy_on_write` gives a job its own copy when it opens one to write.
"""

import os
import stat
from collections.abc import Iterable, Sequence

from common.base.errors import UserError
from common.jobs import consent, records
from common.jobs.connection import Connection, is_disk_full
from common.jobs.paths import folders_above, is_inside
from common.jobs.plan import Plan
from common.jobs.records import Entry, Record, SyncState
from common.jobs.remote import files
from common.jobs.remote.agent import Agent
from common.jobs.selection import Reason

# Native libraries and shell commands write without `copy_on_write` noticing. So the files that
# they are likely to change are never shared: these kinds, small files, and earlier jobs' outputs.
_WRITTEN_NATIVELY = (".h5", ".hdf5", ".pt", ".pth", ".db", ".sqlite", ".sqlite3")
_SMALL_FILE, _ALL_SMALL_FILES = 100_000, 2_000_000  # In bytes.


def send(remote: Connection, record: Record, plan: Plan) -> None:
    """Asks what may be sent, builds the snapshot, and records the state of its files."""
    job, selection, host = plan.job, plan.selection, remote.name
    earlier = [r for r in records.every() if r.host == record.host and r.id != record.id]
    sync_states = {other.id: other.sync_state() for other in earlier}
    same_folder = [other for other in earlier if other.folder == record.folder]
    if job.host:
        agreed = (path for other in same_folder for path in _current(sync_states[other.id]))
        consent.settle_untracked(selection, consent.Answers(host), bool(job.send), agreed)
        consent.report_left_out(selection)
        selection.keep_inner_links()

    sync_state = SyncState(roots=sorted(plan.roots))
    stamps = {path: files.stamp(path) for path in sorted(selection.files)}
    private = _private_files(plan, sync_states.values())
    sources = {
        path: (other, entry.remote, path not in private)
        for other, each in sync_states.items()
        for path, entry in each.entries.items()
        if path in stamps and entry.local == stamps[path] and each.target(path) == path
    }
    # rsync would copy a folder's permissions, and a job cannot write in a read-only folder.
    folders = selection.folders.union(map(os.path.dirname, [*stamps, *selection.links]))
    record.save()
    reused = remote.call(Agent.build, record.id, sorted(folders), selection.links, sources)
    paths = sorted(stamps.keys() - set(reused))
    if job.host:
        try:
            consent.check_size(paths, host, job.max_send_gb)
        except (UserError, KeyboardInterrupt):
            remote.call(Agent.remove, record.id)
            record.delete()
            raise
    _copy(remote, record, paths, same_folder)
    remote.call(Agent.set_modes, record.id, {p: _mode(p, p in private) for p in stamps})
    for path, there in remote.call(Agent.listing, record.id, True)["changed"].items():
        link = selection.links.get(path)  # If it leads to the original, the job may replace that.
        here = files.stamp(path) if link == path else link or stamps.get(path)
        sync_state.entries[path] = Entry(here, there)
    record.save_sync_state(sync_state)
    for other in earlier:
        if other.fetched:
            _remove_inputs(remote, other, plan)


def changed_files(record: Record) -> list[str]:
    """The files that the job was given, and that have since changed on this machine."""
    entries = record.sync_state().entries.items()
    sent = ((p, e) for p, e in entries if e.local and isinstance(e.remote, list) and not e.fetched)
    changed = {path for path, entry in sent if not entry.is_current(path)}
    return sorted(changed.difference(consent.our_own_streams(filter(os.path.exists, changed))))


def _current(sync_state: SyncState) -> list[str]:
    """The local files that have not changed since they were copied."""
    entries = sync_state.entries.items()
    return [path for path, e in entries if isinstance(e.local, list) and e.is_current(path)]


def _private_files(plan: Plan, earlier: Iterable[SyncState]) -> set[str]:
    """The files that the job gets a copy of. Code and the files of a data flag are all shared."""
    paths = [
        path
        for path in plan.selection.files
        if not (path.endswith(".py") or any(is_inside(path, data) for data in plan.data_paths))
    ]
    outputs = {path for each in earlier for path, entry in each.entries.items() if entry.fetched}
    outputs = {path for path in outputs if "/checkpoints/" not in path}  # They are never rewritten.
    private = {path for path in paths if path in outputs or path.endswith(_WRITTEN_NATIVELY)}
    room = _ALL_SMALL_FILES
    for _, size, path in sorted((p.count("/"), os.path.getsize(p), p) for p in paths):
        if size <= min(_SMALL_FILE, room):
            private.add(path)
            room -= max(size, 4096)
    return private


def _mode(path: str, is_private: bool) -> int:
    readable = stat.S_IMODE(os.stat(path).st_mode) & 0o555 | stat.S_IRUSR
    return readable | (stat.S_IWUSR if is_private else 0)


def _copy(remote: Connection, record: Record, paths: list[str], earlier: Sequence[Record]) -> None:
    # rsync sends only the differences from the last job's version, or from a copy that was cut off.
    basis = [f"--link-dest=../../{other.id}/files" for other in earlier[-1:]]
    arguments = ["--partial", *basis, "/", remote.rsync_path(f"jobs/{record.id}/files/")]
    if paths and (error := remote.rsync(arguments, paths)):
        if is_disk_full(error):
            raise UserError(
                f"The disk that holds ~/.tf-recipes on {remote.name} is full, so no job was "
                "started. Free some space there. `python -m common.jobs remove NAME` deletes an "
                "old job's files."
            )
        raise UserError(f"rsync could not send every file, so no job was started:\n{error}")


def _remove_inputs(remote: Connection, old: Record, plan: Plan) -> None:
    """Removes the inputs of a fetched job that are outdated, or that the new job also has.

    Its outputs and its run folders stay. A secret that an earlier --send allowed is removed.
    """
    secrets = set(plan.selection.left_out(Reason.SECRET))
    with records.locked(old.id):
        sync_state = old.sync_state()
        entries = sync_state.entries
        runs = {os.path.dirname(path) for path in entries if path.endswith("/run.json")}
        paths = [
            path
            for path, entry in entries.items()
            if not entry.fetched
            and entry.local
            and (
                not secrets.isdisjoint([path, *folders_above(path)])
                or (
                    runs.isdisjoint(folders_above(path))
                    and (path in plan.selection.files or not entry.is_current(path))
                )
            )
        ]
        if paths:
            remote.call(Agent.remove_files, old.id, paths)
            sync_state.entries = {path: entries[path] for path in entries.keys() - set(paths)}
            sync_state.entries |= {
                folder: Entry(None, files.FOLDER) for folder in map(os.path.dirname, paths)
            }
            old.save_sync_state(sync_state)
