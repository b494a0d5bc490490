"""absl flags, declared once, as the fields of a frozen dataclass.

    @dataclass(frozen=True)
    class Settings(RunSettings):
        units: int = flag(256, "Width of the hidden layer.", low=1, fixed=True)
        batch_size: int = 64  # Another default for a flag of the parent class.

Nothing is registered with absl until a command parses its arguments, so any number of recipes
can be imported together.
"""

import dataclasses
import difflib
import math
import numbers
import os
import shutil
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, TypedDict, TypeVar, Unpack

from absl import flags as absl_flags

from common.base import arguments
from common.base.errors import UserError

Value = bool | int | float | str | tuple[str, ...]
Values = Mapping[str, Value]
V = TypeVar("V", bool, int, float, str, tuple[str, ...])

_DEFINERS: dict[type, Callable[..., object]] = {
    bool: absl_flags.DEFINE_bool,
    int: absl_flags.DEFINE_integer,
    float: absl_flags.DEFINE_float,
    str: absl_flags.DEFINE_string,
    tuple: absl_flags.DEFINE_multi_string,  # The flag may be repeated.
}


class InMemory(str):
    """The value of --data in `recipe.run(data=frame)`. Messages and run.json show it as a name."""

    table: object  # A pandas DataFrame, an Arrow table, or anything else that Arrow can import.

    @classmethod
    def of(cls, table: object) -> "InMemory":
        value = cls(f"<{type(table).__name__}>")
        value.table = table
        return value


@dataclasses.dataclass(frozen=True)
class Spec:
    """Everything about a flag except its name, type and default."""

    help: str
    short: str | None = None  # A short name, as in `-bs 64`.
    choices: tuple[str, ...] = ()
    low: float = -math.inf  # The smallest value allowed.
    high: float = math.inf  # The largest value allowed.
    saved: bool = True  # It is stored in the run folder, and is the default for later commands.
    fixed: bool = False  # It cannot change after a run has begun.
    inherited: bool = True  # A run that starts from another, with --init_from, takes its value.
    path: bool = False  # It may name a file or folder that the run reads.
    reading: bool = False  # It says how to read a file, so it is fixed for the run's own data.
    formerly: Value | None = None  # Its value in runs that were saved before the flag existed.


class _SpecKeywords(TypedDict, total=False):
    short: str
    choices: tuple[str, ...]
    low: float
    high: float
    saved: bool
    fixed: bool
    inherited: bool
    path: bool
    reading: bool
    formerly: Value


def flag(default: V, help: str, **spec: Unpack[_SpecKeywords]) -> V:
    """Declares a dataclass field as a flag. `Spec` lists the keywords."""
    return dataclasses.field(default=default, metadata={"spec": Spec(help, **spec)})


@dataclasses.dataclass(frozen=True)
class Flags:
    """A set of flag values, checked on creation."""

    unlisted: ClassVar[tuple[str, ...]] = ()  # Flags that are accepted, but left out of --help.

    def __post_init__(self) -> None:
        for name, spec in specs(type(self)).items():
            value = getattr(self, name)
            if spec.choices and value not in spec.choices:
                raise UserError(f"--{name}={value} is not one of {', '.join(spec.choices)}.")
            if isinstance(value, int | float) and not (
                abs(value) < math.inf and spec.low <= value <= spec.high
            ):
                limit = f" and at most {spec.high:,}" if spec.high < math.inf else ""
                raise UserError(f"--{name}={value} must be a number, at least {spec.low}{limit}.")


def _groups(cls: type[Flags]) -> dict[type, dict[str, Spec]]:
    """The flags that each class introduces, the most basic class first."""
    groups: dict[type, dict[str, Spec]] = {}
    for base in reversed(cls.__mro__):
        if dataclasses.is_dataclass(base):
            own = vars(base).get("__annotations__") or base.__annotations__
            fields = [f for f in dataclasses.fields(base) if f.name in own and f.metadata]
            groups[base] = {field.name: field.metadata["spec"] for field in fields}
    return groups


def specs(cls: type[Flags]) -> dict[str, Spec]:
    return {name: spec for group in _groups(cls).values() for name, spec in group.items()}


def types(cls: type[Flags]) -> dict[str, type]:
    """Each flag's type. Under `from __future__ import annotations`, annotations are strings."""
    by_name, found = {kind.__name__: kind for kind in _DEFINERS}, {}
    for field in dataclasses.fields(cls):
        name = str(getattr(field.type, "__name__", field.type)).strip("'\"").partition("[")[0]
        if name not in by_name:
            raise TypeError(f"{cls.__name__}.{field.name} must be a bool, int, float or str.")
        found[field.name] = by_name[name]
    return found


def parse(
    cls: type[Flags], argv: Sequence[str], about: str, unlisted: Collection[str] = ()
) -> dict[str, Any]:
    """Returns the values that `argv` gives. On `--help`, prints `about` and the flags."""
    if arguments.wants_help(argv[1:]):
        print(_help(cls, about, {*cls.unlisted, *unlisted}))
        raise SystemExit(0)
    registry = absl_flags.FLAGS  # The global one, so that plain DEFINE_* flags work as well.
    known, kinds = specs(cls), types(cls)
    for field in dataclasses.fields(cls):
        if field.name not in known:
            raise TypeError(f"Declare {cls.__name__}.{field.name} with flag(default, help).")
        spec = known[field.name]
        for name in set(registry) & {field.name, spec.short or field.name}:  # A library's flag.
            delattr(registry, name)
        kind = str if is_automatic(field.default) else kinds[field.name]
        default = str(field.default) if kind is str else field.default
        _DEFINERS[kind](field.name, default, spec.help, short_name=spec.short)
    try:
        _, *extra = registry(list(argv))
    except absl_flags.Error as error:
        raise UserError(f"{str(error).rstrip('.')}. --help lists the flags.") from None
    if extra:
        raise UserError(f"Unexpected argument {extra[0]!r}. Write flags as --name=value.")
    given: dict[str, Any] = {name: registry[name].value for name in known if registry[name].present}
    for name, value in given.items():
        if is_automatic(default := getattr(cls, name)):
            try:
                given[name] = default if value == "auto" else kinds[name](value)
            except ValueError:
                raise UserError(
                    f"--{name}={value} must be auto, or of type {kinds[name].__name__}."
                ) from None
    return {name: tuple(value) if kinds[name] is tuple else value for name, value in given.items()}


def is_automatic(value: object) -> bool:
    """Whether this is a numeric default that the recipe replaces, which users write as `auto`."""
    return hasattr(value, "is_automatic")


def from_keywords(cls: type[Flags], keywords: Mapping[str, object]) -> dict[str, Any]:
    """Like `parse`, but for a call from Python. A value of None leaves its flag unset."""
    kinds = types(cls)
    for name in keywords.keys() - kinds.keys():
        close = difflib.get_close_matches(name, kinds, 3)
        hint = f"Did you mean: {', '.join(close)}?" if close else "--help lists the flags."
        raise UserError(f"There is no flag {name}. {hint}")
    given = {name: value for name, value in keywords.items() if value is not None}
    return {name: _typed(name, v, kinds[name], getattr(cls, name)) for name, v in given.items()}


def _typed(name: str, value: object, wanted: type, default: object) -> object:
    """Allows what the command line would, as in gpus=2, gpu_ids=[0, 2] and data=Path(...)."""
    if is_automatic(default) and isinstance(value, str) and value == "auto":
        return default
    if isinstance(value, bool):
        if wanted is bool:
            return value
    elif wanted is int and isinstance(value, numbers.Integral):
        return int(value)
    elif wanted is float and isinstance(value, numbers.Real):
        return float(value)
    elif wanted is tuple:
        return tuple(map(str, value if isinstance(value, list | tuple) else [value]))
    elif name in ("data", "eval_data") and hasattr(type(value), "__arrow_c_stream__"):
        return InMemory.of(value)
    elif wanted is str and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    elif wanted is str and isinstance(value, str | numbers.Real | os.PathLike):
        return str(value)
    raise UserError(f"{name}={value!r} must be of type {wanted.__name__}.")


def _help(cls: type[Flags], about: str, unlisted: Collection[str]) -> str:
    """Lists the flags of the most specific class first, which are the recipe's own."""
    width = min(shutil.get_terminal_size().columns, 100)
    lines = [about.strip()]
    for base, group in reversed(_groups(cls).items()):
        group = {name: spec for name, spec in group.items() if name not in unlisted}
        if group:
            lines += ["", (base.__doc__ or "").splitlines()[0].rstrip(".") + ":"]
        for name, spec in group.items():
            default = getattr(cls, name)
            usage = f"--[no]{name}" if isinstance(default, bool) else f"--{name}"
            usage += f"={'|'.join(spec.choices)}" if spec.choices else ""
            usage += f", -{spec.short}" if spec.short else ""
            notes = [f"default: {default!r}"] if default else []
            notes += [f"at most {spec.high:,}"] if spec.high < math.inf else []
            lines.append(f"  {usage}" + (f"  ({'; '.join(notes)})" if notes else ""))
            lines.append(textwrap.indent(textwrap.fill(spec.help, width - 6), " " * 6))
    return "\n".join([*lines, "", "--flagfile=FILE reads flags from a file, one per line."])
