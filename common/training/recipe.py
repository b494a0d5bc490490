"""A recipe's `main`: from the command line to one call of `mode(settings, hardware, run)`."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from common import devices
from common.base import command, console, errors, flags
from common.base.backend import tf
from common.base.errors import UserError
from common.base.settings.run import RunSettings
from common.training import signals
from common.training.folder import RunFolder
from common.training.run import Run

S = TypeVar("S", bound=RunSettings)
Values = Mapping[str, Any]


def main(
    cls: type[S],
    modes: Mapping[str, Callable[[S, Any, Run], None]],
    presets: Mapping[str, Values] | None = None,
    connect: Callable[[S], Any] = devices.connect,
) -> None:
    """Runs the function that --mode names. `connect` turns the device flags into its hardware."""
    console.tolerate_any_text()
    with errors.reported(), contextlib.ExitStack() as stack:
        presets = presets or {}
        given = flags.parse(cls, sys.argv, _about(modes, presets))
        if preset := given.get("preset"):
            _check_choice("preset", preset, presets)
            given = _overlay(presets[preset], given)
        given["model_dir"] = os.path.expanduser(given.get("model_dir") or f"runs/{command.name()}")
        settings = cls(**_overlay({}, given))
        _check(settings, modes)

        folder = RunFolder(Path(settings.model_dir), command.name())
        if settings.mode == "train":
            signals.survive_suspension_warnings()
            hardware = connect(settings)
            folder = stack.enter_context(folder.opened_for_training(hardware.hosts, settings.clean))
        else:
            folder.require_trained()
            hardware = connect(settings)
        if folder.is_trained() and not settings.clean:
            settings = _with_saved(cls, given, folder)

        run = Run(settings, folder, hardware)
        try:
            modes[settings.mode](settings, hardware, run)
            if settings.mode == "train" and settings.export_dir and hardware.hosts.is_chief:
                modes["export"](settings, hardware, run)
        except SystemExit:  # A signal, which all hosts have agreed to stop on.
            hardware.close()
            raise
        except tf.errors.ResourceExhaustedError as error:
            raise UserError(_out_of_room(settings, error.message)) from None
        except tf.errors.OpError:
            hardware.check_connections()
            raise
        hardware.close()


def _about(modes: Values, presets: Mapping[str, Values]) -> str:
    lines = [sys.modules["__main__"].__doc__ or "", f"Modes: {', '.join(modes)}."]
    for name, values in presets.items():
        lines.append(f"--preset={name} is " + " ".join(f"--{k}={v}" for k, v in values.items()))
    return "\n".join(lines)


def _overlay(below: Values, above: Values) -> dict[str, Any]:
    """`above` wins. Naming one limit on the length of training lifts the other."""
    limits = {"train_steps": 0, "train_epochs": 0.0}
    return {**below, **(limits if limits.keys() & above.keys() else {}), **above}


def _check_choice(name: str, value: str, choices: Values) -> None:
    if value not in choices:
        raise UserError(f"--{name}={value} is unknown. This recipe has: {', '.join(choices)}.")


def _check(settings: RunSettings, modes: Values) -> None:
    """Refuses what can be refused before any work."""
    _check_choice("mode", settings.mode, modes)
    if settings.clean and settings.mode != "train":
        raise UserError(f"--clean starts training over. Leave it out of --mode={settings.mode}.")
    if settings.export_dir and "export" not in modes:
        raise UserError("This recipe has no export. Leave out --export_dir.")
    for name in ("data", "eval_data"):
        value = getattr(settings, name)
        is_path = name == "eval_data" or not (value == "builtin" or value.startswith("tfds:"))
        if value and is_path and not Path(value).expanduser().exists():
            raise UserError(f"--{name}={value} does not exist. Check the path.")


def _with_saved(cls: type[S], given: Values, folder: RunFolder) -> S:
    """Fills in from the run folder whatever the command line leaves out."""
    specs = flags.specs(cls)
    saved = {name: value for name, value in folder.read_record().settings.items() if name in specs}
    training = given.get("mode", "train") == "train"
    # Outside training, the seed and the batch size are free: they shape no weights.
    exempt = () if training else flags.specs(RunSettings)
    changes = [
        f"--{name}={saved[name]}, not {value}"
        for name, value in given.items()
        if specs[name].fixed and name not in exempt and saved.get(name, value) != value
    ]
    if changes:
        raise UserError(
            f"{folder.path} was trained with {'; '.join(changes)}.\n"
            "Leave that flag out, choose another --model_dir, or start over with --clean."
        )
    if training:
        del saved["data"]  # Unset means the standard set. `Run.start` compares the contents.
    elif "data" in given:
        del saved["eval_data"]
    elif given["mode"] == "predict":
        del saved["data"]
    return dataclasses.replace(cls(), **_overlay(saved, given))


def _out_of_room(settings: RunSettings, message: str) -> str:
    if "No space left" in message or "quota" in message:
        return f"The disk is full. Free some space for {settings.model_dir}, then run this again."
    sizes = ("batch_size", "seq_length", "max_length", "rnn_units", "num_layers", "hidden_units")
    now = " ".join(f"--{n}={getattr(settings, n)}" for n in sizes if hasattr(settings, n))
    return (
        f"The device ran out of memory. Lower one of {now}\n"
        "On a GPU, --mixed_precision or more --gpus help too."
    )
