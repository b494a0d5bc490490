"""Turns a command line into combinations of flags. A flag with several values is an axis."""

import difflib
import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from absl import flags as absl_flags

from common.base import arguments, flags, mirrored
from common.base.errors import UserError
from common.base.flags import Flags, Value, Values

MOST_RUNS = 1000
_TRUTH = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


@dataclass(frozen=True)
class Trial:
    name: str  # The name of its run folder.
    point: dict[str, Value]  # Its value on each axis.
    flags: dict[str, Value]  # Those values, and the flags that all trials share.
    preset: Values  # The flags that its --preset stands for.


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
    kinds: dict[str, object] = {name: bool if flag.boolean else str for name, flag in plain.items()}
    kinds |= flags.types(cls)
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
        if name not in kinds and not has_value and kinds.get(name.removeprefix("no")) is bool:
            yield name.removeprefix("no"), False
        elif name not in kinds:
            close = difflib.get_close_matches(name, kinds, 1)
            hint = (
                f"Did you mean --{close[0]}?" if close else "The recipe's --help lists its flags."
            )
            raise UserError(f"The recipe has no flag --{name}. {hint}")
        elif has_value:
            yield name, _typed(name, text, kinds[name])
        elif kinds[name] is bool:
            yield name, True
        elif (following := next(rest, None)) is None:
            raise UserError(f"--{name} needs a value.")
        else:
            yield name, _typed(name, following, kinds[name])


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


def trials(given: dict[str, list[Value]], presets: Mapping[str, Values]) -> list[Trial]:
    axes = {name: values for name, values in given.items() if len(values) > 1}
    shared = {name: values[0] for name, values in given.items()}
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise UserError(f"That is {count:,} runs, and a sweep has {MOST_RUNS:,} at most. Split it.")
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    found = []
    for point in points:
        values, shown = shared | point, with_original_paths(point)
        preset = presets.get(str(values.get("preset")), {})
        found.append(Trial(_folder_name(shown), shown, values, preset))
    return found


def with_original_paths(values: dict[str, Value]) -> dict[str, Value]:
    """Undoes what --run_on does to paths, so that a sweep can resume on either machine."""
    return {n: mirrored.original(v) if isinstance(v, str) else v for n, v in values.items()}


def _folder_name(point: dict[str, Value]) -> str:
    """The name depends only on the point, so an axis can grow and the flags can be reordered."""
    exact = ",".join(f"{name}={value}" for name, value in sorted(point.items())) or "run"
    safe = re.sub(r"[^a-z0-9_.,=+-]+", "_", exact.lower())[:120]  # Some disks ignore case.
    if safe == exact.replace("=True", "=true").replace("=False", "=false"):
        return safe
    return f"{safe}-{hashlib.sha256(ascii(exact).encode()).hexdigest()[:8]}"
