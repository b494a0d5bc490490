"""Keeps each run whole during a fetch: the files of one run never enter another's folder."""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from common.base import console
from common.jobs.paths import is_inside, shown, unused_path
from common.jobs.records import Entry, Ledger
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
    ledger: Ledger
    there: Mapping[str, files.Stamp]  # What the snapshot holds now.
    job_name: str

    @property
    def _here(self) -> str:
        return self.ledger.target(self.folder)

    def _known(self) -> dict[str, Entry]:
        entries = self.ledger.entries.items()
        return {p.removeprefix(self.folder): e for p, e in entries if is_inside(p, self.folder)}

    def claim(self, label: str) -> bool:
        """Returns True if the job's new files can go into the local folder as it is.

        They can if no other run is there, and nothing else has trained this one meanwhile.
        Otherwise the whole run is to be fetched again, if need be into FOLDER.from-LABEL.
        """
        ledger, here, known = self.ledger, self._here, self._known()
        found = [
            n for n, what in files.listing(here) if _STATE.fullmatch(n) and what != files.FOLDER
        ]
        is_as_we_left_it = all(n in known and known[n].is_current(here + n) for n in found)
        if is_as_we_left_it and not _is_being_trained(here):
            if "/run.json" in found or "/run.json" not in known:
                return True
            for name in known:  # The run was deleted on this machine.
                if name == "/run.json" or not os.path.lexists(here + name):
                    del ledger.entries[self.folder + name]
            return False
        ledger.forget(self.folder)
        ledger.moved = {p: to for p, to in ledger.moved.items() if not is_inside(p, self.folder)}
        ledger.moved[self.folder] = unused_path(self.folder, f"from-{label}", keep_suffix=False)
        os.makedirs(self._here)
        console.warn(
            f"{shown(here)} now holds another run, or has been trained further, so it is left as "
            f"it is. The run of job {self.job_name} is in {shown(self._here)}."
        )
        return False

    def set_earlier_run_aside(self) -> None:
        """Does nothing unless the job has started the run over."""
        names, earlier = self._outdated(), files.run_id(self._here)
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
        if files.run_id(self._here) != self.run_id:
            return
        for name in [n for n in gone if known[n].fetched and _CHECKPOINT.fullmatch(n)]:
            os.unlink(self._here + name)
            del self.ledger.entries[self.folder + name]
            gone.remove(name)
        self._supersede(gone)

    def _is_gone(self, name: str) -> bool:
        return self.folder + name not in self.there

    def _outdated(self) -> list[str]:
        """The run's untouched local files that the job has changed or removed."""
        return [
            name
            for name, entry in self._known().items()
            if _OUTPUT.fullmatch(name)
            and entry.remote != self.there.get(self.folder + name)
            and entry.is_current(self._here + name)
        ]

    def _supersede(self, names: Iterable[str]) -> str:
        aside = f"{self._here}/{SUPERSEDED}/{time.strftime('%Y%m%d-%H%M%S')}-{self.job_name}"
        for name in names:
            kept = (
                unused_path(aside + name, "again") if os.path.exists(aside + name) else aside + name
            )
            os.makedirs(os.path.dirname(kept), exist_ok=True)
            os.rename(self._here + name, kept)
            del self.ledger.entries[self.folder + name]
        return aside


def _is_being_trained(folder: str) -> bool:
    with contextlib.suppress(OSError), open(f"{folder}/.lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
