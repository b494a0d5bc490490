"""Keeps the files on the other machine in step with those here, and loses none of either's."""

import filecmp
import itertools
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from common.base import atomic, console
from common.base.errors import UserError
from common.jobs import sensitive
from common.jobs.far.agent import NOT_FETCHED, Agent, Listing, Place
from common.jobs.ledger import Entry, Ledger, stamp
from common.jobs.link import Link
from common.jobs.runs import RunFolders
from common.jobs.selection import SUPERSEDED, Selection


class Mirror:
    """Hold the ledger around each call."""

    def __init__(self, link: Link, place: Place):
        self._link, self._remote = link, f"{link.host}:{place['folder']}/files/"
        self.ledger = Ledger(place["token"])
        self._there: dict[str, list[int]] = {}
        self._running: list[int] = []
        self._superseded = f"{SUPERSEDED}/{time.strftime('%Y%m%d-%H%M%S')}"
        self.fetched: dict[str, int] = {}  # Path -> size.

    def _list(self) -> Listing:
        listing = self._link.call(Agent.listing)
        self._there.update(listing["changed"])
        for path in listing["gone"]:
            del self._there[path]
        self._running = listing["running"]
        return listing

    # To the other machine. Fetch first, so that nothing that a job wrote is replaced unseen.

    def to_send(self, selection: Selection) -> list[str]:
        runs, paths = RunFolders(self._there), []
        for path in sorted(selection.files):
            entry = self.ledger.entries.get(path)
            is_there = entry and self._there.get(path, ()) == entry.there
            if entry and entry.here == stamp(path) and (is_there or runs.is_outdated(path)):
                continue
            if entry and self._is_in_use(entry):
                console.warn(f"{shown(path)} is not sent, as a job that still runs there wrote it.")
            else:
                paths.append(path)
        return paths

    def _is_in_use(self, entry: Entry) -> bool:
        return any(_written_since(entry, began) for began in self._running)

    def send(self, paths: list[str], selection: Selection, roots: Collection[str]) -> None:
        ledger = self.ledger
        ledger.sent_at, ledger.roots = time.time_ns(), sorted({*ledger.roots, *roots})
        stale = [
            path
            for path, entry in ledger.entries.items()
            if path not in selection.files
            and (entry.here is None or entry.here != stamp(path))
            and not self._is_in_use(entry)
        ]
        parents = {str(parent) for path in stale for parent in Path(path).parents}
        prune = [] if self._running else [path for path in parents if not os.path.isdir(path)]
        self._link.call(Agent.arrange, stale, prune, sorted(selection.folders))
        for path in stale:
            del ledger.entries[path]
        stamps = {path: stamp(path) for path in paths}
        ledger.entries |= dict.fromkeys(paths, Entry(None, None))  # Half a copy is no job's output.
        ledger.save()
        if paths and (complaint := self._link.rsync(["--partial", "/", self._remote], paths)):
            raise UserError(f"rsync could not send everything, so nothing started:\n{complaint}")
        self._list()
        ledger.entries |= {path: Entry(stamps[path], self._there.get(path)) for path in paths}
        ledger.save()

    # Back from it.

    def fetch(
        self,
        began: int | None = None,
        ended: bool = False,
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        """Brings what jobs have written. `began` is when the one that we follow started."""
        unseen = self._list()["unseen"]
        entries = self.ledger.entries
        wanted = [
            path
            for path, now in self._there.items()
            if path not in entries
            or entries[path].there not in (None, now)
            or (ended and _written_since(entries[path], began) and not os.path.exists(path))
        ]
        wanted = [path for path in wanted if self._may_write(path)]
        if not ended:
            wanted = [path for path in wanted if not path.endswith(atomic.PARTIAL)]
        gone = [path for path in entries if path not in self._there] if unseen else []
        try:
            if wanted:
                self._bring(wanted, ended, meanwhile)
            self._follow_removals(gone, began)
        finally:
            if wanted or gone:
                self.ledger.save()

    def strays(self, began: int) -> list[str]:
        """What the job wrote where nothing is fetched from."""
        new = (path for path, (_, written) in self._there.items() if written >= began)
        return [p for p in new if p not in self.ledger.entries and not self._may_write(p)]

    def _may_write(self, path: str) -> bool:
        """The other machine chooses these names, so it gets no say outside the job's folders."""
        if path != os.path.normpath(path) or NOT_FETCHED.intersection(path.split("/")):
            return False
        return any(f"{path}/".startswith(f"{root}/") for root in self.ledger.roots)

    def _bring(self, paths: list[str], ended: bool, meanwhile: Callable[[], None] | None) -> None:
        """Files arrive in a folder of ours, so that an edit made during the copy is noticed too."""
        arrivals = self.ledger.folder / "arrivals"
        shutil.rmtree(arrivals, ignore_errors=True)
        arrivals.mkdir()
        complaint = self._link.rsync([self._remote, f"{arrivals}/"], paths, meanwhile)
        missing = []
        for path in paths:
            if os.path.isfile(arrived := f"{arrivals}{path}"):
                self.fetched[path] = os.path.getsize(arrived)
                self._install(arrived, path)
            else:
                missing.append(path)
        shutil.rmtree(arrivals)
        if missing and ended:  # While the job runs, a later fetch tries again.
            self._list()
            if any(path in self._there for path in missing):
                raise UserError(
                    f"rsync could not fetch everything:\n{complaint}\nThe files are safe on "
                    f"{self._link.host}. Put that right, and the same command fetches them."
                )

    def _install(self, arrived: str, path: str) -> None:
        ledger, host = self.ledger, self._link.host.strip("[]")
        entry, now, target = ledger.entries.get(path), stamp(path), path
        is_untouched = now is None or (entry and entry.here == now)
        if is_untouched or (os.path.isfile(path) and filecmp.cmp(arrived, path, shallow=False)):
            pass
        elif not entry and self._was_left_out(path):
            kept = next(name for name in _variants(path, f"before-{host}") if not stamp(name))
            shutil.copy2(path, kept)
            console.say(f"The job replaced {shown(path)}. The earlier one is now {shown(kept)}.")
        else:
            names = _variants(path, f"from-{host}")
            target = next(name for name in names if stamp(name) in (None, ledger.copies.get(name)))
            if not stamp(target):
                console.warn(
                    f"{shown(path)} was changed both here and on {host}. Yours is kept, and the "
                    f"job's is {shown(target)}."
                )
        real = os.path.realpath(target)
        os.makedirs(os.path.dirname(real), exist_ok=True)
        # The last step is a rename even between two disks, so that no file is ever half there.
        beside = shutil.move(arrived, f"{os.path.dirname(real)}/.fetched-{os.getpid()}")
        if target == path and stamp(path) != now:  # It was edited during a long move.
            return self._install(beside, path)
        os.replace(beside, real)
        if target != path:
            ledger.copies[target] = stamp(target)
        here = stamp(path) if target == path else None
        ledger.entries[path] = Entry(here, self._there[path], fetched=True)

    def _was_left_out(self, path: str) -> bool:
        """An older output that git ignores, which the job could not see, and so not append to."""
        is_old = os.stat(path).st_ctime_ns < self.ledger.sent_at
        return is_old and os.path.isfile(path) and not sensitive.looks_secret(path)

    def _follow_removals(self, gone: list[str], began: int | None) -> None:
        """What a job removes stays here. But a run folder must not mix two runs."""
        runs, moved = RunFolders(self._there), set()
        for path in gone:
            entry, folder = self.ledger.entries[path], runs.folder_of(path)
            if not (folder and entry.here and entry.there and entry.here == stamp(path)):
                continue
            if not runs.is_outdated(path):
                aside = f"{folder}/{self._superseded}"
                os.makedirs(os.path.dirname(aside + path.removeprefix(folder)), exist_ok=True)
                os.rename(path, aside + path.removeprefix(folder))
                moved.add(aside)
            elif _written_since(entry, began):  # One of this very job, fetched on the way.
                os.unlink(path)
                self.fetched.pop(path, None)
            else:
                continue
            del self.ledger.entries[path]
        for aside in moved:
            console.say(
                f"The job went back on earlier files of its run. They are in {shown(aside)}."
            )


def _written_since(entry: Entry, began: int | None) -> bool:
    """Both times are by the other machine's clock."""
    return bool(entry.fetched and entry.there and began is not None and entry.there[1] >= began)


def _variants(path: str, word: str) -> Iterator[str]:
    """model.WORD.keras, model.WORD-2.keras, and so on."""
    stem, suffix = os.path.splitext(path)
    return (f"{stem}.{word}{f'-{n}' if n > 1 else ''}{suffix}" for n in itertools.count(1))


def shown(path: str) -> str:
    return path.removeprefix(os.getcwd() + "/")
