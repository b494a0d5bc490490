"""Turns a command line into combinations of flags. A flag with several values is an axis."""

import collections
import hashlib
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from absl import flags as absl_flags

from common.base import console, flags, mirrored
from common.base.errors import UserError
from common.base.flags import Flags, Value, Values
from common.base.settings.run import RunSettings

MAX_RUNS = 1000
_FLAG_AND_VALUE = re.compile(r"(--?)([^\W\d][^=]*)=(.*)", re.DOTALL)
_PARSERS: dict[type, Callable[[str], Value]] = {
    bool: absl_flags.BooleanParser().parse,
    int: int,
    float: float,
}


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
    # A recipe may have plain DEFINE_* flags beside its settings.
    plain = [absl_flags.FLAGS[name] for name in absl_flags.FLAGS]
    types = {flag.name: bool if flag.boolean else str for flag in plain} | flags.types(cls)
    short_names = {f.name: f.short_name for f in plain}
    short_names |= {name: spec.short for name, spec in flags.specs(cls).items()}
    given: dict[str, list[Value]] = {}

    class Axis(absl_flags.Flag):
        def parse(self, argument: str) -> None:
            value = _typed(self.name, argument, types[self.name])
            if value not in given.setdefault(self.name, []):
                given[self.name].append(value)

    registry = absl_flags.FlagValues()
    parser: absl_flags.ArgumentParser[str] = absl_flags.ArgumentParser()
    for name, kind in types.items():
        options = {"boolean": kind is bool, "allow_override": True}
        registry[name] = Axis(parser, None, name, None, "", short_names.get(name), **options)
    try:
        _, *extra = registry(["sweep", *words])
    except absl_flags.Error as error:
        if issubclass(cls, RunSettings):
            raise UserError(f"{error}\nThe recipe's --help lists its flags.") from None
        raise UserError(f"{error}\nA script's own flags go after its name.") from None
    if extra:
        raise UserError(
            f"Unexpected argument {extra[0]!r}. Give a flag once for each of its values: "
            "--seed=1 --seed=2."
        )
    return {n: [tuple(map(str, v))] if types[n] is tuple else v for n, v in given.items()}


def _typed(name: str, text: str, kind: type) -> Value:
    """Parses a value, so that 1e-2 and 0.01 are one run. A bad value is refused by its run."""
    try:
        return _PARSERS.get(kind, str)(text)
    except ValueError:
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
    if both := [name for name in axes if name in script_axes]:
        raise UserError(f"--{both[0]} is an axis both before and after the script. Keep only one.")
    axes |= script_axes
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise UserError(f"That is {count:,} runs, and a sweep has {MAX_RUNS:,} at most. Split it.")
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    found = []
    for point in points:
        values = {n: point[n] if len(each) > 1 else each[0] for n, each in given.items()}
        preset, shown = presets.get(str(values.get("preset")), {}), with_original_paths(point)
        words = _with_values(script_arguments, {name: point[name] for name in script_axes})
        found.append(Trial(_folder_name(shown), shown, values, preset, words))
    return found


def _script_axes(words: Sequence[str]) -> dict[str, list[Value]]:
    """A script's flags are unknown, so only a repeated --flag=value counts as an axis."""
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
