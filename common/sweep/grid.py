"""From a command line to its combinations. A flag that is given several times is an axis."""

import dataclasses
import difflib
import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from absl import flags as absl_flags

from common.base import flags, mirrored
from common.base.errors import UserError
from common.base.flags import Flags, Value

MOST_RUNS = 1000
_TRUTH = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


@dataclass(frozen=True)
class Trial:
    name: str  # Of its run folder.
    point: dict[str, Value]  # Its value on each axis.
    flags: dict[str, Value]  # Those, and the flags that all trials share.


def read(cls: type[Flags], words: Sequence[str]) -> dict[str, list[Value]]:
    """Each flag's values, in order and each once."""
    given: dict[str, list[Value]] = {}
    for name, value in _pairs(cls, flags.expanded(words)):
        if value not in given.setdefault(name, []):
            given[name].append(value)
    return given


def _pairs(cls: type[Flags], words: Sequence[str]) -> Iterator[tuple[str, Value]]:
    # A recipe may have plain DEFINE_* flags beside its settings.
    plain = {name: absl_flags.FLAGS[name] for name in absl_flags.FLAGS}
    kinds: dict[str, object] = {name: bool if flag.boolean else str for name, flag in plain.items()}
    kinds |= {field.name: field.type for field in dataclasses.fields(cls)}
    longer = {spec.short: name for name, spec in flags.specs(cls).items() if spec.short}
    rest = iter(words)
    for word in rest:
        if not word.startswith("-"):
            raise UserError(
                f"Unexpected argument {word!r}. Give a flag once for each of its values: "
                "--seed=1 --seed=2."
            )
        name, has_value, text = word.lstrip("-").partition("=")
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
    """So that 1e-2 and 0.01 are one run. A bad value is left for its own run to refuse."""
    try:
        if kind is bool:
            return _TRUTH[text.lower()]
        return int(text) if kind is int else float(text) if kind is float else text
    except (KeyError, ValueError):
        if "," in text:
            each = " ".join(f"--{name}={part.strip()}" for part in text.split(","))
            raise UserError(f"--{name} takes one value at a time. Write: {each}") from None
        return text


def trials(given: dict[str, list[Value]]) -> list[Trial]:
    axes = {name: values for name, values in given.items() if len(values) > 1}
    shared = {name: values[0] for name, values in given.items()}
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise UserError(f"That is {count:,} runs, and a sweep has {MOST_RUNS:,} at most. Split it.")
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    return [Trial(_folder_name(as_typed(p)), as_typed(p), shared | p) for p in points]


def as_typed(values: dict[str, Value]) -> dict[str, Value]:
    """A sweep is the same one with --run_on and without, although that moves its paths."""
    return {n: mirrored.original(v) if isinstance(v, str) else v for n, v in values.items()}


def _folder_name(point: dict[str, Value]) -> str:
    """It depends on the point alone, so an axis can grow, and the flags can change places."""
    exact = ",".join(f"{name}={value}" for name, value in sorted(point.items())) or "run"
    safe = re.sub(r"[^a-z0-9_.,=+-]+", "_", exact.lower())[:120]  # Some disks ignore case.
    if safe == exact.replace("=True", "=true").replace("=False", "=false"):
        return safe
    return f"{safe}-{hashlib.sha256(ascii(exact).encode()).hexdigest()[:8]}"
