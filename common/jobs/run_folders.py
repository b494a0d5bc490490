"""Keeps each run whole during a fetch: the files of one run never enter another's folder."""

import os
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from common.base import console, disk
from common.jobs.paths import is_inside, shown, unused_path
from common.jobs.records import Entry, SyncState
from common.jobs.remote import files
from common.jobs.selection import SUPERSEDED

_CHECKPOINT = re.compile(r"/(checkpoints|estimator)/.*")
# These files say which run a folder holds, and how far it has come.
_STATE = re.compile(rf"{_CHECKPOINT.pattern}|/run\.json|/results\.json")
_OUTPUT = re.compile(rf"{_STATE.pattern}|/flags\.txt|/drift\.json|/\w+\.npz|/(events|assets)/.*")


@dataclass
class RunFolder:
    """A run folder in a job's snapshot. A `name` is a path within it, such as /run.json."""

    folder: str
    run_id: str
    sync_state: SyncState
    snapshot: Mapping[str, files.Stamp]  # What the snapshot holds now.
    job_name: str

    @property
    def _local(self) -> str:
        return self.sync_state.target(self.folder)

    def _known(self) -> dict[str, Entry]:
        entries = self.sync_state.entries.items()
        return {p.removeprefix(self.folder): e for p, e in entries if is_inside(p, self.folder)}

    def claim(self, label: str) -> bool:
        """Returns True if the job's new files can go into the local folder as it is.

        They can if no other run is there, and nothing else has trained this one meanwhile.
        Otherwise the whole run is to be fetched again, if need be into FOLDER.from-LABEL.
        """
        sync_state, local, known = self.sync_state, self._local, self._known()
        found = [
            n for n, what in files.listing(local) if _STATE.fullmatch(n) and what != files.FOLDER
        ]
        is_as_we_left_it = all(n in known and known[n].is_current(local + n) for n in found)
        if is_as_we_left_it and not disk.is_locked(f"{local}/.lock"):
            if "/run.json" in found or "/run.json" not in known:
                return True
            for name in known:  # The run was deleted on this machine.
                if name == "/run.json" or not os.path.lexists(local + name):
                    del sync_state.entries[self.folder + name]
            return False
        sync_state.forget(self.folder)
        sync_state.moved = {
            p: to for p, to in sync_state.moved.items() if not is_inside(p, self.folder)
        }
        sync_state.moved[self.folder] = unused_path(self.folder, f"from-{label}", keep_suffix=False)
        os.makedirs(self._local)
        console.warn(
            f"{shown(local)} now holds another run, or has been trained further, so it is left as "
            f"it is. The run of job {self.job_name} is in {shown(self._local)}."
        )
        return False

    def set_earlier_run_aside(self) -> None:
        """Does nothing unless the job has started the run over."""
        names, earlier = self._outdated(), files.run_id(self._local)
        if earlier and self.run_id:
            is_new = earlier != self.run_id
        else:  # A run keeps all its event files.
            is_new = any(n.startswith("/events/") and self._is_gone(n) for n in names)
        if is_new and names:
            aside = self._supersede(names)
            console.say(f"The job started its run over, so the earlier run is in {shown(aside)}.")

    def follow_removals(self) -> None:
        """Only a checkpoint that this job wrote, and has since replaced, is deleted."""
        known, gone = self._known(), set(filter(self._is_gone, self._outdated()))
        if files.run_id(self._local) != self.run_id:
            return
        for name in [n for n in gone if known[n].fetched and _CHECKPOINT.fullmatch(n)]:
            os.unlink(self._local + name)
            del self.sync_state.entries[self.folder + name]
            gone.remove(name)
        self._supersede(gone)

    def _is_gone(self, name: str) -> bool:
        return self.folder + name not in self.snapshot

    def _outdated(self) -> list[str]:
        """The run's untouched local files that the job has changed or removed."""
        return [
            name
            for name, entry in self._known().items()
            if _OUTPUT.fullmatch(name)
            and entry.remote != self.snapshot.get(self.folder + name)
            and entry.is_current(self._local + name)
        ]

    def _supersede(self, names: Iterable[str]) -> str:
        aside = f"{self._local}/{SUPERSEDED}/{time.strftime('%Y%m%d-%H%M%S')}-{self.job_name}"
        for name in names:
            kept = aside + name
            if os.path.exists(kept):
                kept = unused_path(kept, "again")
            os.makedirs(os.path.dirname(kept), exist_ok=True)
            os.rename(self._local + name, kept)
            del self.sync_state.entries[self.folder + name]
        return aside
