"""Writing an export folder without removing or overwriting any file that we did not write."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from common.base import atomic, console, disk
from common.base.errors import UserError

MANIFEST = ".exported.json"  # The checksums of the files that we wrote.
_FULL = "Free some space there, or choose another --export_dir. An earlier export is intact."


@contextlib.contextmanager
def replacing(target: Path, customizable: Collection[str] = ()) -> Iterator[Path]:
    """Yields an empty folder to fill. Its files then replace those of our last export there.

    If the user has added or edited a `customizable` file, it is kept. Other clashes are refused.
    """
    recorded = _recorded(target)
    with disk.reporting_full(target, _FULL), _scratch_in(target) as scratch:
        yield scratch
        files = [path for path in scratch.rglob("*") if path.is_file()]
        new = {str(path.relative_to(scratch)): [_checksum(path)] for path in files}
        ours = {
            name: sums
            for name, sums in recorded.items()
            if (target / name).is_file() and _checksum(target / name) in sums
        }
        clashes = {name for name in new.keys() - ours if os.path.lexists(target / name)}
        if conflicts := sorted(clashes.difference(customizable)):
            raise UserError(
                f"This export would overwrite {', '.join(conflicts)} in {target}, which was added "
                "or changed after the last export. Nothing was written.\n"
                "Move those files away, or choose another --export_dir."
            )
        for name in sorted(clashes):
            console.say(f"Keeping your own {target / name}.")
            del new[name]
        # Both versions are recorded first, so that an interrupted export can be repeated.
        both = {name: ours.get(name, []) + new.get(name, []) for name in ours.keys() | new}
        atomic.write(target / MANIFEST, json.dumps(both))
        for name in ours.keys() - new:
            (target / name).unlink()
        for name in new:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).replace(target / name)
        atomic.write(target / MANIFEST, json.dumps(new, indent=2, sort_keys=True))


@contextlib.contextmanager
def _scratch_in(target: Path) -> Iterator[Path]:
    """A temporary folder inside `target`, which may be a mount point that cannot be replaced."""
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target, prefix=".exporting-") as name:
        yield Path(name)


def _recorded(target: Path) -> dict[str, list[str]]:
    """The checksums of our last export. A folder with other files and no manifest is refused."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        entries = json.loads((target / MANIFEST).read_bytes()).items()
        inside = target.resolve()
        return {name: s for name, s in entries if (inside / name).resolve().is_relative_to(inside)}
    names = {path.name for path in target.glob("*")} - {"lost+found"}  # A new volume has that.
    if target.is_file() or any(not name.startswith(".export") for name in names):
        raise UserError(
            f"{target} holds something else, not an export from this project. It was not changed. "
            "Choose an empty or new --export_dir."
        )
    return {}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
