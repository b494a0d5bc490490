"""Runs a recipe's `mode(settings, hardware, run)`, from the command line or from Python."""

import atexit
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from common.base import (
    command,
    console,
    errors,
    flags,
    garbage,
    locations,
    privacy,
    scheduler,
    weight_memory,
)
from common.base.backend import keras, tf
from common.base.errors import UserError
from common.base.flags import Value, Values
from common.base.settings.run import RunSettings
from common.hardware import connect as connecting, memory, precision
from common.hardware.gpus.diagnosis import diagnose
from common.hardware.hardware import Hardware
from common.jobs import entry
from common.training import flag_sources, results, signals, source
from common.training.flag_sources import overlay
from common.training.folder import RunFolder, unused_name
from common.training.manifest import StandardDataArrived
from common.training.run import Run
from common.training.variables import Mismatch

S = TypeVar("S", bound=RunSettings)


class Recipe(Generic[S]):
    """A recipe's flags and modes. --mode names the function that is called.

    `name` is that of its run folders; by default it is the name of the recipe's file. `connect`
    turns the device flags into the modes' `hardware`, which for the Estimator is of its own kind.
    """

    def __init__(
        self,
        settings: type[S],
        modes: Mapping[str, Callable[[S, Any, Run], object]],
        presets: Mapping[str, Values] | None = None,
        *,
        connect: Callable[[S], Any] = connecting.connect,
        name: str = "",
    ):
        module = sys._getframe(1).f_globals
        self.name = name or Path(module.get("__file__", "notebook")).stem
        self.about = module.get("__doc__") or ""
        self.settings, self.modes, self.presets = settings, modes, presets or {}
        self._connect = connect

    def main(self) -> None:
        """Runs the command line. A `UserError` ends it with a message."""
        console.tolerate_any_text()
        with errors.reported():
            given = flags.parse(self.settings, sys.argv, self._help(), self._unlisted_flags())
            if given.get("run_on") or given.get("submit"):
                entry.for_recipe(self.name, settings=self.settings)
            if given.get("mode", "train") == "train":
                signals.survive_suspension_warnings()
            self._run(given)
        atexit.register(garbage.collect_for_the_last_time)

    def run(self, **keywords: object) -> Any:
        """Runs a mode with these flags, and returns its result: for training, `results.json`.

        A mistake raises `UserError`. An interrupt saves, then raises `KeyboardInterrupt`.
        """
        with command.called_with(keywords):
            try:
                return self._run(flags.from_keywords(self.settings, keywords))
            except OSError as error:
                raise UserError(errors.describe(error)) from error
            except SystemExit as stop:
                if stop.code == 128 + signal.SIGINT:
                    raise KeyboardInterrupt from None
                raise

    def _help(self) -> str:
        lines = [self.about, f"Modes: {', '.join(self.modes)}."]
        for name, values in self.presets.items():
            spelled = " ".join(f"--{flag}={value}" for flag, value in values.items())
            lines.append(f"--preset={name} is {spelled}")
        return "\n".join(lines)

    def _unlisted_flags(self) -> list[str]:
        is_used = {"export_dir": "export" in self.modes, "preset": bool(self.presets)}
        return ["split_version", *(name for name in is_used if not is_used[name])]

    def _run(self, given: Values) -> object:
        given = self._completed(given)
        settings = self._settings_from(given)
        self._check(settings)
        folder = RunFolder(Path(settings.model_dir), self.name)
        training = settings.mode == "train"
        if not training and settings.checkpoint != "base":  # A pretrained model needs no run.
            folder.require_trained()
        hardware = self._connect(settings)
        with _closing(hardware), contextlib.ExitStack() as stack:
            targets = (folder.path, settings.export_dir or folder.path)
            mask = stack.enter_context(privacy.as_private_as(_inputs(settings, folder), *targets))
            if training:
                how_to_start = {"clean": settings.clean, "init_from": bool(settings.init_from)}
                flag_sources.require_agreement(hardware.hosts, how_to_start)
                opened = folder.opened_for_training(hardware.hosts, settings.clean)
                folder = stack.enter_context(opened)
                folder.restrict(mask)
            try:
                return self._in_folder(given, folder, hardware)
            except StandardDataArrived:
                if hardware.hosts.is_chief:
                    console.say(
                        "The standard data set is now available, so training starts over on it. "
                        f"The run on built-in data is kept in {folder.copy_aside('builtin')}."
                    )
            return self._in_folder({**given, "clean": True}, folder, hardware)

    def _in_folder(self, given: Values, folder: RunFolder, hardware: Hardware) -> object:
        """Completes the flags from the run folder or from --init_from, and calls the mode."""
        settings, origin = self._settings_from(given), None
        with contextlib.ExitStack() as stack:
            if folder.is_trained() and not settings.clean:
                given = flag_sources.with_saved(self.settings, given, folder)
                keeps_precision = settings.mode == "train" and settings.asked_precision == "auto"
                if keeps_precision and isinstance(hardware, Hardware):
                    record = folder.read_record()
                    hardware = precision.resumed(hardware, record.precision, record.emulated)
            elif settings.init_from:
                path = Path(settings.init_from).expanduser()
                origin = stack.enter_context(source.opened(path, self.name, hardware.hosts))
                given = flag_sources.with_inherited(self.settings, given, origin)
            settings = self._settings_from(given)
            flag_sources.require_agreement(hardware.hosts, flag_sources.shared_by_hosts(settings))
            return self._call(settings, hardware, Run(settings, folder, hardware, origin))

    def _call(self, settings: S, hardware: Hardware, run: Run) -> object:
        keras.utils.set_random_seed(settings.seed)
        in_host_memory = isinstance(hardware, Hardware) and not (hardware.on_gpu or hardware.remote)
        checks_memory = settings.mode == "train" and in_host_memory
        memory_check = weight_memory.checked() if checks_memory else contextlib.nullcontext()
        try:
            with run.guarding(), memory_check:
                result = self.modes[settings.mode](settings, hardware, run)
            if settings.mode != "train":
                return result
            if settings.export_dir and hardware.hosts.is_chief:
                self.modes["export"](cast(S, run.settings), hardware, run)
        except Mismatch as error:
            raise UserError(f"{error}\n{_ways_to_go_on(settings)}") from None
        except (tf.errors.ResourceExhaustedError, MemoryError) as error:
            raise UserError(_out_of_room(settings, hardware, error)) from None
        except tf.errors.OpError as error:
            hardware.check_connections()
            if diagnosis := diagnose(error):
                raise UserError(diagnosis) from None
            raise
        return results.read(run.folder) if (run.folder.path / results.FILE).exists() else result

    def _settings_from(self, given: Values) -> S:
        """The overlay makes a given step or epoch limit replace both of the default limits."""
        return self.settings(**overlay({}, given))  # type: ignore[arg-type]

    def _completed(self, given: Values) -> dict[str, Value]:
        """Applies the preset and the default --model_dir, and drops --clean in a restarted job."""
        given = dict(given)
        if preset := given.get("preset"):
            _check_choice("preset", str(preset), self.presets)
            given = overlay(self.presets[str(preset)], given)
        if given.get("clean") and scheduler.was_restarted(os.environ):
            console.say("The scheduler has restarted this job, so it resumes and ignores --clean.")
            given["clean"] = False
        folder = str(given.get("model_dir") or f"runs/{self.name}")
        return given | {"model_dir": os.path.expanduser(folder)}

    def _check(self, settings: S) -> None:
        """Makes the checks that need neither the devices nor the contents of the data."""
        mode = settings.mode
        _check_choice("mode", mode, self.modes)
        if settings.clean and mode != "train":
            raise UserError(f"--clean starts training over. Leave it out of --mode={mode}.")
        if settings.export_dir and "export" not in self.modes:
            raise UserError("This recipe has no export. Leave out --export_dir.")
        if settings.init_from:
            source.check_paths(Path(settings.init_from).expanduser(), Path(settings.model_dir))
        for name in ("data", "eval_data"):
            value = getattr(settings, name)
            is_name = name == "data" and (value == "builtin" or value.startswith("tfds:"))
            if value and not is_name and locations.is_missing(value):
                raise UserError(f"--{name}={value} does not exist. Check the path.")


@contextlib.contextmanager
def _closing(hardware: Hardware) -> Iterator[None]:
    try:
        yield
    except SystemExit:  # A signal, which all hosts have agreed to stop on.
        hardware.close()
        raise
    except BaseException:
        if hardware.hosts.count == 1:  # Closing waits for other hosts, which may be stuck.
            hardware.close()
        raise
    hardware.close()


def _inputs(settings: RunSettings, folder: RunFolder) -> list[str | Path]:
    """The files that a command reads. What it writes is kept as private as they are."""
    inputs = [getattr(settings, name) for name in flag_sources.path_flags(settings)]
    values = (getattr(settings, name) for name in flags.specs(type(settings)))
    inputs += [value for value in values if isinstance(value, str) and os.path.isfile(value)]
    if not settings.data:
        inputs.append(os.environ.get("RECIPES_RAW_DATA", ""))
    if not settings.clean:
        inputs += folder.checkpoints.paths() or [folder.path / "estimator"]
    return list(dict.fromkeys(inputs))


def _check_choice(name: str, value: str, choices: Mapping[str, object]) -> None:
    if value not in choices:
        raise UserError(f"--{name}={value} is unknown. This recipe has: {', '.join(choices)}.")


def _ways_to_go_on(settings: RunSettings) -> str:
    folder = Path(settings.model_dir)
    if settings.mode != "train":
        return f"Undo the change to use {folder}, or train the new model in another --model_dir."
    new = unused_name(folder)
    return (
        f"Nothing in {folder} was changed. Undo your change to resume that run, or:\n"
        f"  train a new run beside it:  {command.to_resume(model_dir=new)}\n"
        f"  replace it:                 {command.to_resume(clean=True)}\n"
        f"If the shapes are unchanged, --init_from={folder} starts the new run from its weights."
    )


def _out_of_room(settings: RunSettings, hardware: Hardware, error: Exception) -> str:
    if "No space left" in str(error) or "quota" in str(error):
        return (
            f"The disk is full. Free some space for {settings.model_dir}, "
            f"then resume with: {command.to_resume()}"
        )
    specs = flags.specs(type(settings))
    own = [n for n in specs if n not in flags.specs(RunSettings) and specs[n].fixed]
    sizes = ["batch_size", *(name for name in own if type(getattr(settings, name)) is int)]
    now = " ".join(f"--{name}={getattr(settings, name)}" for name in sizes)
    smaller = f"a smaller model or batch in another --model_dir. This run has {now}."
    if any(step.whole_batches for step in getattr(hardware, "steps", ())):
        return memory.explain(error, f"Train {smaller}")
    advice = (
        "--accumulate computes each batch in parts, with the same result: "
        f"{command.to_resume(accumulate=2 * settings.accumulate)}\n"
        f"On a GPU, --mixed_precision or more --gpus help too. Or train {smaller}"
    )
    return memory.explain(error, advice)
