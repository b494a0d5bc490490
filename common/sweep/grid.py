"""Turns a command line into combinations of flags. A flag with several values is an axis."""

import collections
import difflib
import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from absl import flags as absl_flags

from common.base import arguments, console, flags, mirrored
from common.base.errors import UserError
from common.base.flags import Flags, Value, Values
from common.base.settings.run import RunSettings

MOST_RUNS = 1000
_FLAG_AND_VALUE = re.compile(r"(--?)([^\W\d][^=]*)=(.*)", re.DOTALL)
_TRUTH = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


@dataclass(frozen=True)
class Trial:
    name: str  # The name of its run folder.
    point: dict[str, Value]  # Its value on each axis.
    flags: dict[str, Value]  # Those values, and the flags that all trials share.
    preset: Values  # The flags that its --preset stands for.
    arguments: list[str]  # A plain script's arguments, with its value on each of their axes.

    @property
    def possible_paths(self) -> list[str]:
        words = [*self.flags.values(), *self.arguments]
        words += [word.partition("=")[2] for word in self.arguments]
        return [word for word in words if isinstance(word, str)]


def kinds(cls: type[Flags]) -> dict[str, type]:
    """The type of each flag, under its name and under its short name."""
    types = flags.types(cls)
    return types | {s.short: types[name] for name, s in flags.specs(cls).items() if s.short}


def read(cls: type[Flags], words: Sequence[str]) -> dict[str, list[Value]]:
    """Returns each flag's distinct values, in order. A repeatable flag has one value, a tuple."""
    given: dict[str, list[Value]] = {}
    for name, value in _pairs(cls, arguments.expanded(words)):
        if value not in given.setdefault(name, []):
            given[name].append(value)
    for name, kind in flags.types(cls).items():
        if kind is tuple and name in given:
            given[name] = [tuple(map(str, given[name]))]
    return given


def _pairs(cls: type[Flags], words: Sequence[str]) -> Iterator[tuple[str, Value]]:
    # A recipe may have plain DEFINE_* flags beside its settings.
    plain = {name: absl_flags.FLAGS[name] for name in absl_flags.FLAGS}
    types = {name: bool if flag.boolean else str for name, flag in plain.items()} | kinds(cls)
    longer = {spec.short: name for name, spec in flags.specs(cls).items() if spec.short}
    rest = iter(words)
    for word in rest:
        if not word.startswith("-"):
            raise UserError(
                f"Unexpected argument {word!r}. Give a flag once for each of its values: "
                "--seed=1 --seed=2."
            )
        name, (_, has_value, text) = arguments.flag_name(word), word.partition("=")
        name = longer.get(name, name)
        if name not in types and not has_value and types.get(name.removeprefix("no")) is bool:
            yield name.removeprefix("no"), False
        elif name not in types:
            close = difflib.get_close_matches(name, types, 1)
            hint = f" Did you mean --{close[0]}?" if close else ""
            if issubclass(cls, RunSettings):
                raise UserError(f"The recipe has no flag --{name}.{hint} Its --help lists them.")
            raise UserError(
                f"The launcher has no flag --{name}.{hint} A script's own flags go after its name."
            )
        elif has_value:
            yield name, _typed(name, text, types[name])
        elif types[name] is bool:
            yield name, True
        elif (following := next(rest, None)) is None:
            raise UserError(f"--{name} needs a value.")
        else:
            yield name, _typed(name, following, types[name])


def _typed(name: str, text: str, kind: object) -> Value:
    """Parses a value, so that 1e-2 and 0.01 are one run. A bad value is refused by its run."""
    try:
        if kind is bool:
            return _TRUTH[text.lower()]
        return int(text) if kind is int else float(text) if kind is float else text
    except (KeyError, ValueError):
        if "," in text:
            each = " ".join(f"--{name}={part.strip()}" for part in text.split(","))
            raise UserError(f"--{name} takes one value at a time. Write: {each}") from None
        return text


def trials(
    given: dict[str, list[Value]],
    presets: Mapping[str, Values],
    script_arguments: Sequence[str] = (),
) -> list[Trial]:
    axes = {name: values for name, values in given.items() if len(values) > 1}
    script_axes = _script_axes(script_arguments)
    for name in axes.keys() & script_axes.keys():
        raise UserError(f"--{name} is an axis both before and after the script. Keep only one.")
    axes |= script_axes
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise UserError(f"That is {count:,} runs, and a sweep has {MOST_RUNS:,} at most. Split it.")
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    found = []
    for point in points:
        values = {n: point[n] if len(each) > 1 else each[0] for n, each in given.items()}
        preset, shown = presets.get(str(values.get("preset")), {}), with_original_paths(point)
        words = _with_values(script_arguments, {name: point[name] for name in script_axes})
        found.append(Trial(_folder_name(shown), shown, values, preset, words))
    return found


def _script_axes(words: Sequence[str]) -> dict[str, list[Value]]:
    """A script's flags are unknown, so only a repeated --flag=value can be told to be an axis."""
    words = list(itertools.takewhile(lambda word: word != "--", words))
    values: dict[str, dict[Value, None]] = {}
    for match in filter(None, map(_FLAG_AND_VALUE.fullmatch, words)):
        values.setdefault(match[2], {})[match[3]] = None
    for word, count in collections.Counter(words).items():
        if re.fullmatch(r"--[^=]+", word) and (count > 1 or word[2:] in values):
            console.warn(f"every run gets each {word} with no =. For an axis, write {word}=VALUE.")
    return {name: list(each) for name, each in values.items() if len(each) > 1}


def _with_values(words: Sequence[str], point: Mapping[str, Value]) -> list[str]:
    """Keeps each axis's flag once, where it first appears, with the point's value."""
    kept: list[str] = []
    left = dict(point)
    for index, word in enumerate(words):
        if word == "--":
            return [*kept, *words[index:]]
        match = _FLAG_AND_VALUE.fullmatch(word)
        if not match or match[2] not in point:
            kept.append(word)
        elif match[2] in left:
            kept.append(f"{match[1]}{match[2]}={left.pop(match[2])}")
    return kept


def with_original_paths(values: dict[str, Value]) -> dict[str, Value]:
    """Undoes what --run_on does to paths, so that a sweep can resume on either machine."""
    return {n: mirrored.original(v) if isinstance(v, str) else v for n, v in values.items()}


def comparable(script_arguments: Sequence[str]) -> list[str]:
    """A form that does not depend on the machine, or on the order of the --flag=value words."""
    flagged, others = [], []
    for word in script_arguments:
        if match := _FLAG_AND_VALUE.fullmatch(word):
            flagged.append(f"{match[1]}{match[2]}={mirrored.original(match[3])}")
        else:
            others.append(mirrored.original(word))
    return others + sorted(flagged)


def _folder_name(point: dict[str, Value]) -> str:
    """The name depends only on the point, so an axis can grow and the flags can be reordered."""
    exact = ",".join(f"{name}={value}" for name, value in sorted(point.items())) or "run"
    safe = re.sub(r"[^a-z0-9_.,=+-]+", "_", exact.lower())[:120]  # Some disks ignore case.
    if safe == exact.replace("=True", "=true").replace("=False", "=false"):
        return safe
    return f"{safe}-{hashlib.sha256(ascii(exact).encode()).hexdigest()[:8]}"
