"""Keeps a script and its child processes on the GPUs that the launcher claimed.

To CUDA, `CUDA_VISIBLE_DEVICES=0` means the machine's first GPU, which may be another job's. Here it
means the first claimed GPU: each value is translated to UUIDs when it is set or passed to a child.

Any Python that the script starts runs this file, so it imports only the standard library.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

VISIBLE = "CUDA_VISIBLE_DEVICES"
_CLAIM = "RECIPES_SCRIPT_GPUS"  # The job that holds the claim, then each UUID, with commas.
_FOLDER = os.path.dirname(os.path.abspath(__file__))
# An assignment at the start of a shell command. One in the arguments, as of ssh, is left alone.
_ASSIGNMENT = re.compile(
    rf"""((?:^|[;&|(\n])\s*(?:export\s+|env\s+)?(?:\w+=\S*\s+)*{VISIBLE}=["']?)(\d[\d,]*)"""
)


def translate(value: str, claimed: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the UUIDs that `value` selects, and its entries that name no claimed GPU.

    Such an entry was written for another machine, so it gets a claimed GPU if one is left over.
    """
    entries = []
    for entry in map(str.strip, value.split(",")):
        if not re.match(r"\d+$|GPU-|MIG-", entry):
            break  # As in CUDA, an invalid entry such as -1 ends the list.
        entries.append(entry)
    named = {}
    for entry in entries:
        if entry in claimed:  # Where NVML fails, a claimed GPU is known only by its index.
            named[entry] = entry
        elif entry.isdecimal() and int(entry) < len(claimed):
            named[entry] = claimed[int(entry)]
        elif not entry.isdecimal():
            named.update((entry, uuid) for uuid in claimed if uuid.startswith(entry))
    spare = iter([uuid for uuid in claimed if uuid not in named.values()])
    chosen = [named.get(entry) or next(spare, "") for entry in entries]
    return list(dict.fromkeys(filter(None, chosen))), [e for e in entries if e not in named]


class Guard:
    def __init__(self, claimed: Sequence[str], warn: Callable[[str], None] = lambda message: None):
        self.claimed = list(claimed)
        self.visible = ""  # What CUDA sees. `os.environ` does not show a change by `os.putenv`.
        self.on_child: Callable[[], None] = lambda: None
        self._warn = warn

    def install(self) -> None:
        guard = self
        self.visible = os.environ.get(VISIBLE, "")

        class Environ(type(os.environ)):  # type: ignore[misc]
            def __setitem__(self, name: str, value: str) -> None:
                super().__setitem__(name, guard.confine(value) if name == VISIBLE else value)

        os.environ.__class__ = Environ
        self._wrap(os, "putenv", self._putenv)
        self._wrap(os, "unsetenv", self._unsetenv)
        self._wrap(os, "system", self._system)
        for name in ("execve", "posix_spawn", "posix_spawnp"):
            self._wrap(os, name, self._exec)
        self._wrap(subprocess.Popen, "__init__", self._popen)
        os.register_at_fork(before=lambda: self.on_child())
        # The real setGPU would look at all of the machine's GPUs, and one is claimed already.
        sys.modules["setGPU"] = ModuleType("setGPU")

    def export(self) -> None:
        """Passes the claim on to child processes."""
        os.environ.update(self._for_child(os.environ))

    def confine(self, value: str) -> str:
        chosen, outside = translate(value, self.claimed)
        if outside and self.claimed:
            self._warn(
                f"the script sets {VISIBLE}={value}, but its indices count only the claimed GPUs "
                f"({len(self.claimed)}), so it gets {len(chosen)} of those. "
                "Use --gpus or --gpu_ids to claim others."
            )
        return ",".join(chosen)

    def _for_child(self, environ: Mapping[str, str]) -> dict[str, str]:
        environ = {os.fsdecode(name): os.fsdecode(value) for name, value in environ.items()}
        paths = [path for path in environ.get("PYTHONPATH", "").split(os.pathsep) if path]
        return {
            **environ,
            VISIBLE: self.confine(environ.get(VISIBLE, ",".join(self.claimed))),
            _CLAIM: ",".join([_this_job(), *self.claimed]),
            "PYTHONPATH": os.pathsep.join(dict.fromkeys([_FOLDER, *paths])),
        }

    def _in_shell(self, command: object) -> object:
        if not isinstance(command, str):
            return command
        return _ASSIGNMENT.sub(lambda match: match[1] + self.confine(match[2]), command)

    @staticmethod
    def _wrap(owner: object, name: str, wrapper: Callable) -> None:
        original = getattr(owner, name)
        replacement = functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k))
        setattr(owner, name, replacement)

    def _putenv(self, original: Callable, name: str | bytes, value: str | bytes) -> None:
        if os.fsdecode(name) == VISIBLE:
            value = self.visible = self.confine(os.fsdecode(value))
        original(name, value)

    def _unsetenv(self, original: Callable, name: str | bytes) -> None:
        if os.fsdecode(name) == VISIBLE:  # Without it, CUDA would show every GPU.
            os.putenv(VISIBLE, ",".join(self.claimed))
        else:
            original(name)

    def _system(self, original: Callable, command: str) -> int:
        self.on_child()
        return original(self._in_shell(command))

    def _exec(
        self, original: Callable, path: str, argv: list[str], env: dict[str, str], **options: object
    ) -> int:
        self.on_child()
        return original(path, argv, env if env is None else self._for_child(env), **options)

    def _popen(
        self, original: Callable, process: object, args: object, *more: object, **options: object
    ) -> None:
        self.on_child()
        if isinstance(env := options.get("env"), Mapping):
            options["env"] = self._for_child(env)
        if options.get("shell"):
            args = self._in_shell(args)
        elif isinstance(args, (list, tuple)) and len(args) > 2:
            program = os.path.basename(os.fsdecode(args[0]))
            if program in ("env", "sh", "bash", "dash", "zsh"):
                args = [self._in_shell(word) for word in args]
        original(process, args, *more, **options)


def _this_job() -> str:
    """A job that the script submits inherits its environment, but gets GPUs of its own."""
    job_ids = [os.environ.get(name, "") for name in ("SLURM_JOB_ID", "JOB_ID", "PBS_JOBID")]
    return "/".join([os.uname().nodename, *job_ids])


def _start_child() -> None:
    job, *claimed = os.environ.get(_CLAIM, "").split(",")
    if job == _this_job():
        Guard(claimed).install()
        # This translates any index that a shell has set in between.
        os.environ[VISIBLE] = os.environ.get(VISIBLE, ",".join(claimed))
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # This file hides any other sitecustomize, such as Debian's, so run that one too.
    others = [path for path in sys.path if not path.endswith(os.path.join("launch", "guard"))]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _start_child()
