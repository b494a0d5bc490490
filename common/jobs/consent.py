"""Asks the user what may be sent, and remembers the answers."""

import contextlib
import glob
import json
import os
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from common.base import atomic, console
from common.base.errors import UserError
from common.jobs import records
from common.jobs.paths import folders_above, shown, shown_list
from common.jobs.selection import Reason, Selection

_MOST_OF_A_KIND = 5  # More files than this with one folder and suffix are listed as a pattern.


class Answers:
    """Whether each file or folder of this project may go to one host. Kept on this machine."""

    def __init__(self, host: str):
        self.host = host
        self.path = records.folder() / f"send-{records.digest(os.getcwd(), host)}.json"
        self._answers: dict[str, bool] = {}
        with contextlib.suppress(FileNotFoundError, ValueError):
            self._answers = json.loads(self.path.read_bytes())

    def get(self, path: str) -> bool | None:
        """The answer for this file, or else for the nearest folder that holds it."""
        paths = (path, *folders_above(path))
        return next((self._answers[each] for each in paths if each in self._answers), None)

    def remember(self, answers: Mapping[str, bool]) -> None:
        if answers.items() - self._answers.items():
            self._answers = Answers(self.host)._answers | dict(answers)
            kept = {path: answer for path, answer in self._answers.items() if os.path.exists(path)}
            atomic.write(self.path, json.dumps(kept, indent=2, sort_keys=True) + "\n")


def settle_untracked(
    selection: Selection, answers: Answers, has_send_flag: bool, mirrored: Iterable[str] = ()
) -> None:
    """Adds the untracked files that the user agrees to. With no terminal, --send is the answer.

    `mirrored` are the files that the host already has as they are now, so they need no consent.
    """
    selection.files |= set(selection.left_out(Reason.UNTRACKED)).intersection(mirrored)
    untracked = selection.left_out(Reason.UNTRACKED)
    answers.remember(dict.fromkeys(our_own_streams(untracked), False))
    groups = _grouped([path for path in untracked if answers.get(path) is None], selection)
    if groups and has_terminal():
        answers.remember(_ask_about(groups, answers))
    elif groups and not has_send_flag:
        flags = "\n".join(f"  {send_flag(name)}" for name in groups)
        raise UserError(
            f"Nothing was sent to {answers.host}, because the job may or may not need some files. "
            f"They are {Reason.UNTRACKED.value}, and there is no terminal to ask on.\n"
            f"Add the flags for those that it needs:\n{flags}\n"
            "If it needs none of them, add --send= with no value, or list them in .gitignore."
        )
    selection.files.update(filter(answers.get, untracked))
    # A script may take an existing folder to mean that its contents are there too.
    selection.folders -= _folders_with_files(untracked) - _folders_with_files(selection.files)


def check_size(paths: Sequence[str], host: str, max_send_gb: float) -> None:
    """Says how much is being sent, after asking if that is above the limit."""
    sizes = {path: os.path.getsize(path) for path in paths}
    size = sum(sizes.values())
    total = f"{console.count(len(paths), 'file')} ({readable_size(size)})"
    if size > max_send_gb * 1e9:
        largest = shown_list(sorted(paths, key=sizes.__getitem__, reverse=True), 3)
        question = f"This would send {total} to {host}. The largest: {largest}."
        if not (has_terminal() and _ask(f"{question} Continue? [y/N]") == "y"):
            raise UserError(
                f"{question}\nNothing was sent. List what the job does not need in .gitignore, "
                f"or allow it with --max_send_gb={size // 10**9 + 1}."
            )
    console.say(f"Sending {total} to {host}.")


def report_left_out(selection: Selection) -> None:
    for reason in Reason:
        if not (paths := selection.left_out(reason)):
            continue
        console.say(f"Leaving out ({reason.value}): {shown_list(paths)}")
        if reason in (Reason.SECRET, Reason.LINK):
            sendable = [p for p in paths if reason is Reason.LINK or os.path.isfile(p)]
            if sendable:
                console.say(f"  To send one, name it, as in {send_flag(shown(sendable[0]))}")


def has_terminal() -> bool:
    return os.isatty(0) and os.isatty(2)


def send_flag(pattern: str) -> str:
    return f"--send={shlex.quote(pattern)}"


def readable_size(size: int) -> str:
    units = [(10**9, "GB"), (10**6, "MB"), (10**3, "kB")]
    return next((f"{size / n:,.1f} {unit}" for n, unit in units if size >= n), f"{size} bytes")


def our_own_streams(paths: Iterable[str]) -> list[str]:
    """The files that this command's input or output is redirected to, such as nohup.out."""
    streams = []
    for descriptor in range(3):
        with contextlib.suppress(OSError):
            streams.append(os.fstat(descriptor))
    return [path for path in paths if any(os.path.samestat(os.stat(path), s) for s in streams)]


def _folders_with_files(files: Iterable[str]) -> set[str]:
    return {folder for path in files for folder in folders_above(path)}


def _grouped(files: Sequence[str], selection: Selection) -> dict[str, list[str]]:
    """Maps each value for --send to the files, or the one folder, that it stands for.

    A folder stands for its files if it holds nothing but them.
    """
    others = selection.files.union(*map(selection.left_out, Reason)).difference(files)
    mixed, kinds = _folders_with_files(others), defaultdict(set)
    for path in files:
        folders = [f for f in folders_above(path) if f in selection.folders and f not in mixed]
        if folders:
            kinds[folders[-1]].add(folders[-1])
        else:
            folder, suffix = glob.escape(os.path.dirname(path)), os.path.splitext(path)[1]
            kinds[f"{folder}/*{suffix}" if suffix else path].add(path)
    groups = {}
    for pattern, paths in kinds.items():
        if len(paths) > _MOST_OF_A_KIND and paths == set(glob.glob(pattern)):
            groups[shown(pattern)] = sorted(paths)
        else:
            groups |= {shown(path) + "/" * os.path.isdir(path): [path] for path in paths}
    return dict(sorted(groups.items()))


def _ask_about(groups: Mapping[str, list[str]], answers: Answers) -> dict[str, bool]:
    console.say(f"These are {Reason.UNTRACKED.value}:")
    console.say("\n".join(f"  {name}" for name in groups))
    choice = _ask(f"Send them to {answers.host}? Answer yes, no, or choose for each. [y/N/c]")
    agreed = {
        name: (_ask(f"Send {name}? [y/N]") if choice == "c" else choice) == "y" for name in groups
    }
    console.say(f"The answer is remembered. To be asked again, delete {answers.path}")
    return {path: agreed[name] for name, paths in groups.items() for path in paths}


def _ask(question: str) -> str:
    """Returns the first letter of the answer."""
    print(console.printable(question), end=" ", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower()[:1]
