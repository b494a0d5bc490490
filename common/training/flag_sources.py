"""Where a flag's value comes from: the command, its preset, the run folder or --init_from."""

import json
import os
from collections.abc import Mapping

from common.base import flags
from common.base.errors import UserError
from common.base.flags import Value, Values
from common.base.settings.devices import DeviceSettings
from common.base.settings.run import RunSettings
from common.hardware.hosts import Hosts
from common.training.folder import RunFolder

# Hosts must agree on these, although they are not saved. Each host has its own paths.
_UNSAVED_BUT_SHARED = ("accumulate", "precision", "mixed_precision", "clean")
_LENGTHS = {"train_steps": 0, "train_epochs": 0.0}  # The flags that limit a run, each when unset.


def overlay(below: Values, above: Values) -> dict[str, Value]:
    """`above` wins. If it sets only one of the step and epoch limits, the other is removed."""
    return {**below, **(_LENGTHS if _LENGTHS.keys() & above.keys() else {}), **above}


def with_saved(cls: type[RunSettings], given: Values, folder: RunFolder) -> dict[str, Value]:
    """Fills in from the run folder whatever the command leaves out."""
    specs, record = flags.specs(cls), folder.read_record()
    # A default that is marked as automatic is an ordinary value when a command gives it.
    automatic = {
        name: value
        for name, value in record.automatic.items()
        if name in specs and specs[name].fixed and not flags.is_automatic(getattr(cls, name))
    }
    saved = _recorded(cls, folder.saved_settings())
    # Asking again for a fixed flag's automatic value gives the one that the run resolved.
    given = {name: v for name, v in given.items() if name not in automatic or automatic[name] != v}
    given = {name: value for name, value in given.items() if not flags.is_automatic(value)}
    training = given.get("mode", "train") == "train"
    # Outside training, the seed and the batch size may change, because no weights depend on them.
    exempt = () if training else flags.specs(RunSettings)
    if changes := _changes(cls, saved, {n: v for n, v in given.items() if n not in exempt}):
        raise UserError(
            f"{folder.path} was trained with {changes}.\n"
            "Leave that flag out to use this run, or choose another --model_dir for a new run."
        )
    if training or _names_own_data(saved, given):
        _require_same_reading(cls, saved, given, folder)
    if any(given.get(name) for name in _LENGTHS) and "patience" in record.automatic:
        saved["patience"] = record.automatic["patience"]  # It came with the automatic length.
    if training:
        del saved["data"]  # Unset means the standard set. `Run.start` compares the contents.
    elif "data" in given:
        del saved["eval_data"]
    elif given["mode"] == "predict":
        del saved["data"]
    return overlay(saved, given)


def with_inherited(cls: type[RunSettings], given: Values, source: RunFolder) -> dict[str, Value]:
    """Fills in the recipe's own flags, which define the model, from the --init_from run."""
    specs, general = flags.specs(cls), flags.specs(RunSettings)
    saved = _recorded(cls, source.saved_settings())
    inherited = {n: v for n, v in saved.items() if n not in general and specs[n].inherited}
    for name, value in inherited.items():
        if isinstance(value, int | float) and not specs[name].low <= value <= specs[name].high:
            raise UserError(
                f"--init_from={source.path}, a run of {source.any_record().recipe}, does not fit "
                f"this model: it has --{name}={value}.\nName a run of this model, or leave it out."
            )
    if changes := _changes(cls, inherited, given):
        raise UserError(
            f"--init_from={source.path} was trained with {changes}.\n"
            "Leave that flag out, because the new run must have the same model."
        )
    return overlay(inherited, given)


def _recorded(cls: type[RunSettings], recorded: Values) -> dict[str, Value]:
    specs = flags.specs(cls)
    former = {name: spec.formerly for name, spec in specs.items() if spec.formerly is not None}
    known = {name: value for name, value in recorded.items() if name in specs}
    return former | {name: tuple(v) if isinstance(v, list) else v for name, v in known.items()}


def path_flags(settings: RunSettings) -> list[str]:
    """The flags that name input files: those declared so, and any with an absolute path."""
    specs, general = flags.specs(type(settings)), flags.specs(RunSettings)

    def is_path(value: object) -> bool:
        return (
            isinstance(value, str) and len(value) > 1 and value[0] == "/" and os.path.exists(value)
        )

    own = [name for name in specs if name not in general and specs[name].saved]
    return [n for n in specs if specs[n].path or (n in own and is_path(getattr(settings, n)))]


def _names_own_data(saved: Values, given: Values) -> bool:
    """Whether a command other than training reads a file that the run has read."""
    named = str(given.get("eval_data") or given.get("data") or "")
    if not named:
        return given["mode"] == "eval"
    return os.path.abspath(os.path.expanduser(named)) in (saved["data"], saved["eval_data"])


def _require_same_reading(
    cls: type[RunSettings], saved: Values, given: Values, folder: RunFolder
) -> None:
    for name, spec in flags.specs(cls).items():
        if spec.reading and name in given and saved.get(name, given[name]) != given[name]:
            raise UserError(
                f"{folder.path} read its data with --{name}={saved[name]}, so its weights do not "
                f"fit --{name}={given[name]}. Nothing was changed.\nLeave that flag out to use "
                "this run. To train with it, add --clean or choose another --model_dir."
            )


def _changes(cls: type[RunSettings], saved: Values, given: Values) -> str:
    def differs(name: str) -> bool:
        if name == "init_from" and saved[name] and given[name]:
            return os.path.abspath(str(saved[name])) != os.path.abspath(str(given[name]))
        return saved[name] != given[name]

    specs = flags.specs(cls)
    changed = [name for name in given if specs[name].fixed and name in saved and differs(name)]
    return "; ".join(f"--{name}={saved[name]}, not {given[name]}" for name in changed)


def require_agreement(hosts: Hosts, values: Mapping[str, object]) -> None:
    """Every host stops with the same message, which names the first flag that differs."""
    hosts_flags = [json.loads(each) for each in hosts.from_all(json.dumps(values).encode())]
    for name in sorted({name for each in hosts_flags for name in each}):
        values_by_host = [str(each.get(name, "(no such flag)")) for each in hosts_flags]
        if len(set(values_by_host)) > 1:
            listed = ", ".join(f"{value} on host {i}" for i, value in enumerate(values_by_host, 1))
            raise UserError(f"The hosts differ in --{name}: {listed}. Give all the same value.")


def shared_by_hosts(settings: RunSettings) -> dict[str, object]:
    specs, local = flags.specs(type(settings)), flags.specs(DeviceSettings)
    own = (*local, *path_flags(settings))
    names = [name for name, spec in specs.items() if spec.saved and name not in own]
    return {name: getattr(settings, name) for name in (*names, *_UNSAVED_BUT_SHARED)}
