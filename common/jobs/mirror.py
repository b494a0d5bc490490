"""Keeps the files on the remote host in step with the local ones, and loses none on either side."""

import contextlib
import filecmp
import itertools
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from common.base import atomic, console, privacy
from common.base.errors import UserError
from common.jobs import sensitive
from common.jobs.connection import Connection
from common.jobs.consent import Answers
from common.jobs.remote.agent import NOT_FETCHED, Agent, Listing, Workspace
from common.jobs.selection import SUPERSEDED, Reason, Selection, folders_above, is_inside, shown
from common.jobs.sync_state import Entry, SyncState, stamp

_RUN_OUTPUT = re.compile(r"/((checkpoints|events|estimator|assets)/.*|results\.json)")
_CHECKPOINT = re.compile(r"(.*)/checkpoints/step-(\d+)(\.best)?\.npz")


class Mirror:
    """Lock `state` around each call. Fetch before sending, so that no output is replaced unseen."""

    def __init__(self, connection: Connection, workspace: Workspace, answers: Answers):
        self._connection, self._answers, self._host = connection, answers, connection.host.name
        self._rsync_path = f"{self._host}:{workspace['folder']}/files/"
        self.state = SyncState(workspace["token"])
        self._remote: dict[str, list[int]] = {}  # The size and time of each file in the mirror.
        self._running: list[int] = []  # When each job began that still runs.
        self._superseded = f"{SUPERSEDED}/{time.strftime('%Y%m%d-%H%M%S')}"
        self.fetched: dict[str, int] = {}  # The size of each file that this command has fetched.

    def _list(self) -> Listing:
        listing = self._connection.call(Agent.listing)
        self._remote.update(listing["changed"])
        for path in listing["gone"]:
            del self._remote[path]
        self._running = listing["running"]
        return listing

    def current_files(self) -> list[str]:
        """The local files that have not changed since they were copied."""
        return [
            p for p, entry in self.state.entries.items() if entry.local and entry.local == stamp(p)
        ]

    def changed_files(self, selection: Selection) -> list[str]:
        """The selected files that the mirror lacks, or has in another version."""
        runs, paths = _RunFolders(self._remote), []
        for path in sorted(selection.files):
            entry = self.state.entries.get(path)
            is_there = entry and self._remote.get(path, ()) == entry.remote
            if entry and entry.local == stamp(path) and (is_there or runs.is_outdated(path)):
                continue
            if entry and self._is_in_use(entry):
                console.warn(f"{shown(path)} is not sent, because a running job wrote it there.")
            else:
                paths.append(path)
        return paths

    def _is_in_use(self, entry: Entry) -> bool:
        return any(_written_since(entry, began) for began in self._running)

    def send(self, paths: list[str], selection: Selection, roots: Collection[str]) -> None:
        state = self.state
        state.sent_at, state.roots = time.time_ns(), sorted({*state.roots, *roots})
        stale = self._stale_files(selection)
        parents = {folder for path in stale for folder in folders_above(path)}
        prune = [] if self._running else [path for path in parents if not os.path.isdir(path)]
        # rsync would copy a folder's permissions, and a job cannot write in a read-only folder.
        folders = selection.folders.union(map(os.path.dirname, paths))
        self._connection.call(Agent.arrange, stale, prune, sorted(folders))
        for path in stale:
            del state.entries[path]
        stamps = {path: stamp(path) for path in paths}
        state.entries |= dict.fromkeys(paths, Entry(None, None))  # A partial copy is not fetched.
        state.save()
        if paths and (error := self._connection.rsync(["--partial", "/", self._rsync_path], paths)):
            raise UserError(f"rsync could not send every file, so no job was started:\n{error}")
        self._list()
        state.entries |= {path: Entry(stamps[path], self._remote.get(path)) for path in paths}
        state.save()

    def _stale_files(self, selection: Selection) -> list[str]:
        """Copies that are out of date, and those of secrets that an earlier --send allowed."""
        secrets = set() if self._running else set(selection.left_out(Reason.SECRET))
        return [
            path
            for path, entry in self.state.entries.items()
            if path not in selection.files
            and not self._is_in_use(entry)
            and (
                entry.local is None
                or entry.local != stamp(path)
                or not (entry.fetched or secrets.isdisjoint([path, *folders_above(path)]))
            )
        ]

    def keeping_private(self) -> contextlib.AbstractContextManager[None]:
        """In this block, fetched files are no more readable than the files that were sent."""
        entries = self.state.entries
        return privacy.as_private_as(path for path in entries if not entries[path].fetched)

    def fetch(
        self,
        began: int | None = None,
        ended: bool = False,
        while_waiting: Callable[[], None] | None = None,
    ) -> None:
        """Fetches what jobs have written. `began` is when the job that we follow started."""
        has_jobs = self._list()["has_jobs"]
        entries = self.state.entries
        wanted = [
            path
            for path, now in self._remote.items()
            if path not in entries
            or entries[path].remote not in (None, now)
            or (ended and _written_since(entries[path], began) and not os.path.exists(path))
        ]
        wanted = [path for path in wanted if self._may_write(path)]
        if not ended:
            wanted = [path for path in wanted if not path.endswith(atomic.PARTIAL)]
        gone = [path for path in entries if path not in self._remote] if has_jobs else []
        try:
            if wanted:
                self._download(wanted, ended, while_waiting)
            self._follow_removals(gone, began)
        finally:
            if wanted or gone:
                self.state.save()

    def unfetched(self, began: int) -> list[str]:
        """The files that the job wrote outside the paths that are fetched from."""
        new = (path for path, (_, written) in self._remote.items() if written >= began)
        return [p for p in new if p not in self.state.entries and not self._may_write(p)]

    def _may_write(self, path: str) -> bool:
        """The remote host chooses these paths, so neither they nor a link may leave our roots."""
        if path != os.path.normpath(path) or NOT_FETCHED.intersection(path.split("/")):
            return False
        real = os.path.realpath(path)
        return any(is_inside(real, os.path.realpath(root)) for root in self.state.roots)

    def _download(
        self, paths: list[str], ended: bool, while_waiting: Callable[[], None] | None
    ) -> None:
        """Files arrive in a folder of ours first, so that an edit during the copy is noticed."""
        staging = self.state.folder / "staging"
        shutil.rmtree(staging, ignore_errors=True)
        for folder in {os.path.dirname(path) for path in paths}:
            os.makedirs(f"{staging}{folder}", exist_ok=True)
        error = self._connection.rsync([self._rsync_path, f"{staging}/"], paths, while_waiting)
        arrived = {path for path in paths if os.path.isfile(f"{staging}{path}")}
        answers: dict[str, bool] = {}
        try:
            for path in sorted(arrived):
                self.fetched[path] = os.path.getsize(f"{staging}{path}")
                answers |= self._install(f"{staging}{path}", path)
        finally:
            self._answers.remember(answers)
        shutil.rmtree(staging)
        if ended and (missing := set(paths) - arrived):  # Before the end, a later fetch retries.
            self._list()
            if not missing.isdisjoint(self._remote):
                raise UserError(
                    f"rsync could not fetch every file:\n{error}\nThe files are safe on "
                    f"{self._host}. Fix the cause, and run the same command to fetch them."
                )

    def _install(self, arrived: str, path: str) -> dict[str, bool]:
        """Moves a fetched file into place. Returns whether each file it made may be sent again."""
        state, host = self.state, self._host.strip("[]")
        entry, now, target, made = state.entries.get(path), stamp(path), path, {}
        is_untouched = now is None or (entry and entry.local == now)
        if is_untouched or (os.path.isfile(path) and filecmp.cmp(arrived, path, shallow=False)):
            pass
        elif not entry and self._was_left_out(path):
            kept = next(name for name in _variants(path, f"before-{host}") if not stamp(name))
            shutil.copy2(path, kept)
            made[kept] = False
            console.say(f"The job replaced {shown(path)}. The earlier file is now {shown(kept)}.")
        else:
            names = _variants(path, f"from-{host}")
            target = next(name for name in names if stamp(name) in (None, state.copies.get(name)))
            if not stamp(target):
                console.warn(
                    f"{shown(path)} was changed both here and on {host}. Yours is kept, and the "
                    f"job's is {shown(target)}."
                )
        if os.path.isfile(path):  # The new version is no more readable than the old one.
            privacy.restrict([Path(arrived)], ~os.stat(path).st_mode & 0o077)
        real = os.path.realpath(target)
        os.makedirs(os.path.dirname(real), exist_ok=True)
        # The last step is a rename even between two disks, so that no file is ever half written.
        beside = shutil.move(arrived, f"{os.path.dirname(real)}/.fetched-{os.getpid()}")
        if target == path and stamp(path) != now:  # It was edited during a long move.
            return made | self._install(beside, path)
        os.replace(beside, real)
        if target != path:
            state.copies[target] = stamp(target)
        local = stamp(path) if target == path else None
        state.entries[path] = Entry(local, self._remote[path], fetched=True)
        return made | {target: target == path}

    def _was_left_out(self, path: str) -> bool:
        """Whether this is an older output that the job could not see, and so has written anew."""
        is_old = os.stat(path).st_ctime_ns < self.state.sent_at
        return is_old and os.path.isfile(path) and not sensitive.looks_secret(path)

    def _follow_removals(self, gone: list[str], began: int | None) -> None:
        """A file that a job removes stays here, except that a run folder must not mix two runs."""
        runs, moved = _RunFolders(self._remote), set()
        for path in gone:
            entry, folder = self.state.entries[path], runs.folder_of(path)
            if not (folder and entry.local and entry.remote and entry.local == stamp(path)):
                continue
            if not runs.is_outdated(path):
                aside = f"{folder}/{self._superseded}"
                os.makedirs(os.path.dirname(aside + path.removeprefix(folder)), exist_ok=True)
                os.rename(path, aside + path.removeprefix(folder))
                moved.add(aside)
            elif _written_since(entry, began):  # This job wrote the checkpoint, then replaced it.
                os.unlink(path)
                self.fetched.pop(path, None)
            else:
                continue
            del self.state.entries[path]
        for aside in moved:
            console.say(f"The job restarted its run, so the earlier files are in {shown(aside)}.")


class _RunFolders:
    """The run folders among the files that are in the mirror now."""

    def __init__(self, files: Collection[str]):
        self._folders = [p.removesuffix("/run.json") for p in files if p.endswith("/run.json")]
        self._checkpoints = [match for path in files if (match := _CHECKPOINT.fullmatch(path))]

    def folder_of(self, path: str) -> str | None:
        """The folder of the run that wrote this file, if a run did."""
        inside = (folder for folder in self._folders if is_inside(path, folder))
        return next((f for f in inside if _RUN_OUTPUT.fullmatch(path.removeprefix(f))), None)

    def is_outdated(self, path: str) -> bool:
        """Whether this is a checkpoint that a later one in the mirror has replaced."""
        if "/estimator/model.ckpt-" in path:  # An index file names the ones that count.
            return self.folder_of(path) is not None
        ours = _CHECKPOINT.fullmatch(path)
        return ours is not None and any(
            other[1] == ours[1] and int(other[2]) > int(ours[2]) and (other[3] or not ours[3])
            for other in self._checkpoints
        )


def _written_since(entry: Entry, began: int | None) -> bool:
    """Both times are by the remote host's clock."""
    return bool(entry.fetched and entry.remote and began is not None and entry.remote[1] >= began)


def _variants(path: str, word: str) -> Iterator[str]:
    """Yields model.WORD.keras, model.WORD-2.keras, and so on."""
    stem, suffix = os.path.splitext(path)
    return (f"{stem}.{word}{f'-{n}' if n > 1 else ''}{suffix}" for n in itertools.count(1))
