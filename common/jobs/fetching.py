"""Brings a job's files to this machine. No local file is lost, and no two runs are mixed."""

import contextlib
import filecmp
import os
import shutil
import stat
from collections import defaultdict

from common.base import atomic, console, errors, privacy
from common.base.errors import UserError
from common.jobs import consent, records, sensitive
from common.jobs.connection import Connection, is_disk_full
from common.jobs.paths import folders_above, is_inside, shown, shown_list, unused_path
from common.jobs.records import Entry, Record, Waiting
from common.jobs.remote import files
from common.jobs.remote.agent import Agent
from common.jobs.remote.files import FOLDER, Stamp
from common.jobs.run_folders import RunFolder
from common.jobs.selection import STAGING


class Fetcher:
    def __init__(self, remote: Connection, record: Record):
        self._remote, self._record = remote, record
        self._label = remote.name.strip("[]") if record.host else record.name  # For file names.
        self._sync_state = record.sync_state()
        self._snapshot: dict[str, Stamp] = {}  # What the snapshot holds now.
        self._run_ids: dict[str, str] = {}  # The ID of each run folder in it.
        self._may_send: dict[str, bool] = {}  # Whether a later job may have each new file.
        sent = [path for path, entry in self._sync_state.entries.items() if not entry.fetched]
        self._mask = privacy.mask_for(filter(os.path.isfile, sent))

    def fetch(self, ended: bool, while_waiting: Waiting = None) -> None:
        """Fetches what has changed. Only users who can read the job's inputs can read it."""
        with records.locked(self._record.id, while_waiting), contextlib.ExitStack() as stack:
            stack.callback(os.umask, os.umask(privacy.current_mask() | self._mask))
            self._sync_state, before = self._record.sync_state(), self._record.sync_state()
            try:
                while not self._try_to_fetch(ended, while_waiting):
                    pass
            except OSError as error:
                raise self._failure(errors.describe(error)) from None
            finally:
                if self._sync_state != before:
                    self._record.save_sync_state(self._sync_state)
                if self._record.host:
                    consent.Answers(self._remote.name).remember(self._may_send)

    def report(self) -> None:
        entries, host = self._sync_state.entries, self._remote.name
        fetched = [e.remote for e in entries.values() if e.fetched and e.remote != FOLDER]
        size = consent.readable_size(sum(s[0] for s in fetched if isinstance(s, list)))
        if self._record.host:
            console.say(f"Fetched {console.count(len(fetched), 'file')} ({size}) from {host}.")
        if left := [path for path in self._changed() if not self._may_write(path)]:
            console.warn(
                f"the job wrote {shown_list(left)}, outside the working folder and the paths "
                f"that the command names, or as links that lead there. Those files stay on {host}, "
                f"under {self._remote.root(self._record.id)}."
            )

    def _list(self) -> None:
        listing = self._remote.call(Agent.listing, self._record.id, not self._snapshot)
        self._snapshot.update(listing["changed"])
        for path in listing["gone"]:
            del self._snapshot[path]
        self._run_ids = listing["runs"]

    def _changed(self) -> list[str]:
        known = self._sync_state.entries
        return [p for p, now in self._snapshot.items() if p not in known or known[p].remote != now]

    def _wanted(self, ended: bool) -> list[str]:
        paths = self._changed()
        if ended:  # An output that was deleted here is fetched again.
            outputs = (p for p, entry in self._sync_state.entries.items() if entry.fetched)
            paths += (p for p in outputs if not os.path.lexists(self._sync_state.target(p)))
        else:
            paths = [
                p for p in paths if not p.endswith(atomic.PARTIAL) and self._snapshot[p] != FOLDER
            ]
        return sorted(path for path in self._snapshot.keys() & paths if self._may_write(path))

    def _may_write(self, path: str) -> bool:
        """The remote host chooses these paths, so neither they nor a link may leave our roots."""
        if not isinstance(self._snapshot[path], str):
            return self._is_in_roots(path)
        # Through a link, a later job could be sent a local file that the user has kept back.
        end = self._end_of_link(path)
        is_the_jobs = not os.path.lexists(end) or any(is_inside(p, end) for p in self._snapshot)
        return self._is_in_roots(path) and self._is_in_roots(end) and is_the_jobs

    def _is_in_roots(self, path: str) -> bool:
        if path != os.path.normpath(path) or files.NOT_FETCHED.intersection(path.split("/")):
            return False
        real = os.path.realpath(self._sync_state.target(path))
        roots = [*self._sync_state.roots, *self._sync_state.moved.values()]
        return any(is_inside(real, os.path.realpath(root)) for root in roots)

    def _end_of_link(self, path: str) -> str:
        text = str(self._snapshot[path]).removeprefix(self._remote.root(self._record.id))
        return os.path.normpath(os.path.join(os.path.dirname(path), text))

    def _try_to_fetch(self, ended: bool, while_waiting: Waiting) -> bool:
        """Returns False if a run was moved to another folder, so that the fetch must start over."""
        self._list()
        wanted = self._wanted(ended)
        runs = [
            RunFolder(folder, run_id, self._sync_state, self._snapshot, self._record.name)
            for folder, run_id in self._run_ids.items()
        ]
        changing = [run for run in runs if any(is_inside(path, run.folder) for path in wanted)]
        if not all(run.claim(self._label) for run in changing):
            return False
        with contextlib.ExitStack() as cleanup:
            arrived, error = self._download(wanted, cleanup, while_waiting)
            with records.locked("install"):  # Another job may have the same paths.
                if not all(run.claim(self._label) for run in changing):
                    return False
                self._warn_of_shared(wanted)
                for run in changing:
                    run.set_earlier_run_aside()
                for path, staged in arrived.items():
                    self._install(staged, path)
                if len(arrived) == len(wanted) and not self._record.fetched:
                    for run in runs:
                        run.follow_removals()
        if missing := set(wanted) - arrived.keys():
            self._list()
            if ended and not missing.isdisjoint(self._snapshot):  # Otherwise a later fetch retries.
                raise self._failure(error)
        return True

    def _failure(self, cause: str) -> UserError:
        return UserError(
            f"{cause}\nThe job's files are safe on {self._remote.name}. Fix the cause, and then "
            f"run: {self._record.command_to('fetch')}"
        )

    def _download(
        self, paths: list[str], cleanup: contextlib.ExitStack, while_waiting: Waiting
    ) -> tuple[dict[str, str], str]:
        """Returns where each path has arrived, and why others have not.

        Files arrive in a hidden folder on the disk where they belong. So no file is ever half
        written, and an edit during the copy is noticed.
        """
        beside, groups = {os.stat(".").st_dev: os.getcwd()}, defaultdict(list)
        for path in paths:
            above = folders_above(os.path.realpath(self._sync_state.target(path)))
            folder = next(filter(os.path.isdir, above))
            groups[beside.setdefault(os.stat(folder).st_dev, folder)].append(path)
        arrived: dict[str, str] = {}
        error = ""
        source = self._remote.rsync_path(f"jobs/{self._record.id}/files/")
        for folder, group in groups.items():
            staging = f"{folder}/{STAGING}{self._record.id}"
            shutil.rmtree(staging, ignore_errors=True)
            cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
            try:
                for path in group:
                    self._stage(staging + path, path)
                regular = [path for path in group if not os.path.lexists(staging + path)]
                failure = regular and self._remote.rsync([source, staging], regular, while_waiting)
            except OSError as problem:
                failure = str(problem)
            if failure and is_disk_full(failure):
                error = f"The disk that holds {folder} on this machine is full."
            elif failure:
                error = f"Not every file could be fetched:\n{failure}"
            arrived |= {path: staging + path for path in group if os.path.lexists(staging + path)}
        return arrived, error

    def _stage(self, staged: str, path: str) -> None:
        """Creates what needs no rsync: a file's parent folder, an empty folder or a link."""
        os.makedirs(
            staged if self._snapshot[path] == FOLDER else os.path.dirname(staged), exist_ok=True
        )
        if isinstance(self._snapshot[path], str):
            start = os.path.realpath(os.path.dirname(self._sync_state.target(path)))
            folder, name = os.path.split(self._sync_state.target(self._end_of_link(path)))
            os.symlink(os.path.relpath(f"{os.path.realpath(folder)}/{name}", start), staged)

    def _warn_of_shared(self, paths: list[str]) -> None:
        entries = self._sync_state.entries
        inputs = [path for path in paths if path in entries and not entries[path].fetched]
        if inputs and (shared := self._remote.call(Agent.shared, self._record.id, inputs)):
            console.warn(
                f"a job overwrote {shown_list(shared)} in place, although several jobs share "
                "that read-only file. Each of them now sees the new contents, so check its results."
            )

    def _install(self, staged: str, path: str) -> None:
        self._make_room_for_folders(path)
        sync_state, is_link = self._sync_state, os.path.islink(staged)
        target, entry = sync_state.target(path), sync_state.entries.get(path)
        if self._snapshot[path] == FOLDER:
            os.makedirs(target, exist_ok=True)
            sync_state.entries[path] = Entry(None, FOLDER, fetched=True)
            return
        if not is_link:  # The new version is no more readable than the old one.
            allowed = os.stat(target).st_mode | 0o700 if os.path.isfile(target) else 0o777
            os.chmod(staged, stat.S_IMODE(os.stat(staged).st_mode) & allowed | stat.S_IWUSR)
        is_untouched = entry and entry.is_current(target)
        if os.path.lexists(target) and not (is_untouched or _is_same(staged, target)):
            self._resolve_conflict(path)
        target = sync_state.target(path)
        replaces_link = is_link or (entry and isinstance(entry.local, str))
        real = target if replaces_link else os.path.realpath(target)
        os.makedirs(os.path.dirname(real), exist_ok=True)
        if os.path.islink(real):  # A move would follow a link to a folder.
            os.unlink(real)
        shutil.move(staged, real)
        sync_state.entries[path] = Entry(files.stamp(real, not is_link), self._snapshot[path], True)
        if not is_link:
            self._may_send[target] = target == path

    def _make_room_for_folders(self, path: str) -> None:
        """Handles a local file or link that stands where the job has a folder."""
        itself = [path] if self._snapshot[path] == FOLDER else []
        for folder in reversed([*itself, *folders_above(path)]):
            target, entry = self._sync_state.target(folder), self._sync_state.entries.get(folder)
            was_link = entry and isinstance(entry.local, str) and os.path.islink(target)
            if was_link or (os.path.lexists(target) and not os.path.isdir(target)):
                self._resolve_conflict(folder)

    def _resolve_conflict(self, path: str) -> None:
        """Keeps both versions. The local one keeps its name if it is newer than the job."""
        sync_state, target = self._sync_state, self._sync_state.target(path)
        if self._is_older(path):
            kept = unused_path(target, f"before-{self._label}")
            os.rename(target, kept)
            self._may_send[kept] = False
            sync_state.forget(path)
            console.say(f"The job replaced {shown(target)}. The earlier one is now {shown(kept)}.")
        else:
            sync_state.moved[path] = unused_path(path, f"from-{self._label}")
            sync_state.forget(path)
            console.warn(
                f"{shown(target)} was changed both here and by job {self._record.name}. Yours is "
                f"kept, and the job's is {shown(sync_state.moved[path])}."
            )

    def _is_older(self, path: str) -> bool:
        """Whether each local file at this path is as the job got it, or is older than the job."""
        target = self._sync_state.target(path)
        is_folder = os.path.isdir(target) and not os.path.islink(target)
        for inner in [name for name, _ in files.listing(target)] if is_folder else [""]:
            here = target + inner
            if entry := self._sync_state.entries.get(path + inner):
                if not (entry.is_current(here) or os.path.isdir(here)):
                    return False
            elif os.lstat(here).st_ctime_ns >= self._sync_state.sent_at or (
                os.path.isfile(here) and sensitive.looks_secret(here)
            ):
                return False
        return True


def _is_same(staged: str, path: str) -> bool:
    if os.path.islink(staged):
        return os.readlink(staged) == files.stamp(path, follow_links=False)
    return os.path.isfile(path) and filecmp.cmp(staged, path, shallow=False)
