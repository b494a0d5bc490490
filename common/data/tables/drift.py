"""Compares the columns of a file with those of the training data, to find drift.

A cell is unusual if it is missing, out of range, or a category that training did not see. The
training rows show how often that happens by chance. Only the columns that matter to the model can
stop a prediction or mark a row, because a change in another column hardly changes the answers.
"""

import collections
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.base import atomic
from common.base.errors import UserError
from common.data.tables import numbers
from common.data.tables.names import names_in
from common.data.tables.reading import Table
from common.data.tables.schema import AnyFeatures, Schema

FILE = "drift.json"
MISSING, OUT_OF_RANGE, UNSEEN = "missing", "out of range", "unseen"
FEWEST_ROWS = 20  # A shorter file cannot be judged as a whole, so its rows are only marked.
MATTERS = 0.01  # Shuffling a column that matters raises the error by this share.
TAIL_ROWS = 20
FALSE_ALARMS = 0.005  # The chance that a long-tailed column like the training data gets a mark.

_CALENDAR = re.compile(r"(\w+_)?(year|yr|month|mnth|quarter|week)|day|period")


@dataclasses.dataclass(frozen=True)
class Range:
    """Where the training values of a number lie."""

    low: float
    high: float
    isolated: list[float]  # Values that lie apart from the others, such as -999 for "unknown".
    # These two define a scale that compresses long tails. A spread of 0 is a log scale.
    center: float = 0.0
    spread: float = 1.0
    # On that scale: where the lower and the upper tail start, and their mean lengths.
    starts: tuple[float, float] = (0.0, 0.0)
    lengths: tuple[float, float] = (1e-4, 1e-4)

    @staticmethod
    def of(values: np.ndarray) -> "Range":
        values = np.sort(values[np.isfinite(values)].astype(float))
        if not values.any():
            return Range(0, 0, [])
        isolated = _isolated(np.unique(values))
        values = values[~np.isin(values, isolated)]
        center = float(np.median(values))
        spread = float(np.median(np.abs(np.unique(values) - center))) or 1.0
        span = Range(values[0], values[-1], isolated, center, 0.0 if values[0] > 0 else spread)
        scaled, size = span._scaled(values), min(TAIL_ROWS, len(values) // 4) + 1
        starts, least = (scaled[size - 1], scaled[-size]), np.ptp(scaled) / 40 + 1e-4
        lower, upper = starts[0] - scaled[:size].mean(), scaled[-size:].mean() - starts[1]
        return dataclasses.replace(
            span, starts=starts, lengths=(max(lower, least), max(upper, least))
        )

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        if self.spread:
            return np.arcsinh((values - self.center) / self.spread)
        return np.log(values.clip(1e-300))

    def surprise(self, values: np.ndarray) -> np.ndarray:
        """Minus the log of the chance that a value in a tail lies so far out. 0 within the range.

        Each tail is assumed to be exponential. Its length is measured on `TAIL_ROWS` training rows.
        """
        values = values.astype(float)
        scaled, (low, high) = self._scaled(values), self._scaled(np.array([self.low, self.high]))
        (lower, upper), distances = self.lengths, np.zeros(len(values))
        below, above = scaled < low - lower / 4, scaled > high + upper / 4  # A small margin.
        distances[below] = (self.starts[0] - scaled[below]) / lower
        distances[above] = (scaled[above] - self.starts[1]) / upper
        if 0 in self.isolated:  # A value between zero and the others is not far from both.
            distances[below & (values > 0)] = 1
        distances[np.isin(values, self.isolated)] = 0
        return TAIL_ROWS * np.log1p(distances / TAIL_ROWS)


def _isolated(distinct: np.ndarray) -> list[float]:
    """The zero below positive values, and the few outer values that a wide gap cuts off."""
    zero, distinct = ([0.0], distinct[1:]) if distinct[0] == 0 else ([], distinct)
    if len(distinct) <= 20:
        return zero
    scaled = np.log(distinct) if distinct[0] > 0 else distinct
    few = min(len(distinct) // 20, 20)
    wide = np.flatnonzero(np.diff(scaled) > (scaled[-1 - few] - scaled[few]) / 2) + 1
    first = max(wide[wide <= few], default=0)
    end = min(wide[wide >= len(distinct) - few], default=len(distinct))
    return [*zero, *distinct[:first].tolist(), *distinct[end:].tolist()]


@dataclasses.dataclass(frozen=True)
class Profile:
    """One column in the training data."""

    rows: int
    counts: dict[str, float]  # The cells of each unusual kind.
    range: Range | None = None
    matters: bool = True


class Unusual(NamedTuple):
    column: str
    kind: str
    rows: np.ndarray  # A mask.
    surprise: np.ndarray  # For each row, minus the log of its chance in the training data.


@dataclasses.dataclass
class DriftCheck:
    """Call `count` on every part of a file. Then `drifted` and `marks` judge the whole file."""

    schema: Schema
    profiles: dict[str, Profile]

    def __post_init__(self) -> None:
        self._rows = 0
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._examples: dict[tuple[str, str], str] = {}
        self._most_surprise = 0.0

    @staticmethod
    def fit(
        schema: Schema, table: Table, features: AnyFeatures, matter: list[str], by_time: str = ""
    ) -> "DriftCheck":
        """Describes the training rows. `matter` lists the columns that matter to the model."""
        profiles = {}
        for name in schema.columns:
            span = None
            if (values := _numbers(schema, features, name)) is not None:
                span = Range.of(values)
                if _is_time(schema, name, values) or name in names_in(by_time, table.names):
                    span = dataclasses.replace(span, high=np.inf)
            unusual = _unusual(schema, table, features, name, Profile(0, {}, span))
            counts = {each.kind: float(each.rows.sum()) for each in unusual}
            profiles[name] = Profile(len(table), counts, span, name in matter)
        return DriftCheck(schema, profiles)

    def save(self, folder: Path) -> None:
        profiles = {name: dataclasses.asdict(profile) for name, profile in self.profiles.items()}
        atomic.write(folder / FILE, json.dumps(profiles))

    @staticmethod
    def load(folder: Path, schema: Schema) -> "DriftCheck":
        if not (folder / FILE).exists():
            return DriftCheck(schema, _estimated_profiles(folder, schema))
        try:
            profiles = {
                name: Profile(**each | {"range": each["range"] and Range(**each["range"])})
                for name, each in json.loads((folder / FILE).read_bytes()).items()
            }
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UserError(
                f"{folder / FILE} is damaged. Run the training command again, which rebuilds it."
            ) from None
        return DriftCheck(schema, profiles)

    def count(self, table: Table, features: AnyFeatures) -> None:
        self._rows += int((~table.is_blank).sum())
        for column, kind, rows, surprise in self._unusual(table, features):
            if rows.any() and (column, kind) not in self._examples:
                self._examples[column, kind] = table.describe_cell(column, int(rows.argmax()))
            self._counts[column, kind] += int((rows & ~table.is_blank).sum())
            if self.profiles[column].matters:
                self._most_surprise = max(self._most_surprise, surprise.max())

    def drifted(self, that_matter: bool = True) -> dict[str, str]:
        """The columns that are unusual in most rows, each with a description."""
        if self._rows < FEWEST_ROWS:
            return {}
        found = {}
        for name, profile in self.profiles.items():
            kinds = [kind for kind in profile.counts if self._is_beyond_chance(name, kind)]
            shares = {kind: self._counts[name, kind] / self._rows for kind in kinds}
            if sum(shares.values()) > 0.5 and profile.matters == that_matter:
                said = " and ".join(f"{kind} in {share:.0%}" for kind, share in shares.items())
                example = self._examples[name, max(shares, key=shares.__getitem__)]
                found[name] = f"{said} of the rows ({example}{self._in_training(name)})"
        return found

    def describe(self, path: str) -> str:
        """Lists the columns that have drifted. The text is empty if none of them matters."""
        if not (lines := [f"  {name} is {how}" for name, how in self.drifted().items()]):
            return ""
        others = list(self.drifted(that_matter=False).items())[:10]
        lines += [f"  {name}, which the model hardly uses, is {how}" for name, how in others]
        return "\n".join([f"{path} is unlike the training data:", *lines])

    @property
    def has_marks(self) -> bool:
        is_surprising = self._most_surprise > self._surprise_by_chance
        counted = (key for key in self._counts if self.profiles[key[0]].matters)
        return is_surprising or any(self._is_beyond_chance(*key) for key in counted)

    @property
    def _surprise_by_chance(self) -> float:
        """The surprise that chance explains. A longer file holds rarer values by chance."""
        return float(np.log(max(self._rows, 1) / FALSE_ALARMS))

    def marks(self, table: Table, features: AnyFeatures) -> np.ndarray:
        """For each row, a text such as `area out of range; city unseen`, or an empty one."""
        marks = np.full(len(table), "", object)
        for column, kind, rows, surprise in self._unusual(table, features):
            is_common = self._is_beyond_chance(column, kind)
            marked = rows if is_common else surprise > self._surprise_by_chance
            marked = marked & self.profiles[column].matters
            marks[marked] = [f"{old}{old and '; '}{column} {kind}" for old in marks[marked]]
        return marks

    def _unusual(self, table: Table, features: AnyFeatures) -> Iterator[Unusual]:
        for name, profile in self.profiles.items():
            yield from _unusual(self.schema, table, features, name, profile)

    def _is_beyond_chance(self, name: str, kind: str) -> bool:
        """Whether the file has far more such cells than a sample of the training data would."""
        profile, count = self.profiles[name], self._counts[name, kind]
        usual = (profile.counts.get(kind, 0) + 3) / (profile.rows + 4)
        if not count or (share := count / self._rows) <= min(2 * usual, (1 + usual) / 2):
            return False
        # Chernoff's bound: the chance of so many is at most exp(-rows * divergence).
        rest = max(1 - share, 1e-12)
        divergence = share * np.log(share / usual) + rest * np.log(rest / (1 - usual))
        significance = 0.01 if self._rows < FEWEST_ROWS else 0.001
        return bool(np.exp(-self._rows * divergence) < significance)

    def _in_training(self, name: str) -> str:
        if name not in self.schema.numeric:
            return ""
        knots = self.schema.numeric[name].knots
        return f"; training had {knots[0]:g} to {knots[-1]:g}"


def columns_that_matter(
    importance: Mapping[str, float], error: float, trivial_error: float
) -> list[str]:
    """The columns whose importance is large relative to the error and to the gain over a guess."""
    least = MATTERS * max(error, trivial_error - error)
    return [name for name, increase in importance.items() if increase >= least]


def _numbers(schema: Schema, features: AnyFeatures, name: str) -> np.ndarray | None:
    """The values of a numeric column, or the trend of a date."""
    if name in schema.dates:
        parts = schema.dates[name].features
        name = parts.get("trend") or next(iter(parts.values()))
    return schema.view(features, name) if name in schema.numeric else None


def _is_time(schema: Schema, name: str, values: np.ndarray) -> bool:
    """Whether later data will naturally have greater values: dates, years or Unix times."""
    if name in schema.dates:
        return "trend" in schema.dates[name].features
    values = values[np.isfinite(values)]
    spans = (1900, 2100), (190_001, 210_012), (1e9, 2e9), (1e12, 2e12)
    fits = any(((low <= values) & (values <= high)).all() for low, high in spans)
    counts_periods = _CALENDAR.fullmatch(name) and not re.search("per_|_(last|a)_", name)
    is_small = bool((values <= 366).all())
    return not (values % 1).any() and (fits or bool(counts_periods and is_small))


def _unusual(
    schema: Schema, table: Table, features: AnyFeatures, name: str, profile: Profile
) -> Iterator[Unusual]:
    def of_kind(kind: str, rows: np.ndarray) -> Unusual:
        return Unusual(name, kind, rows, np.where(rows & (not profile.counts.get(kind)), np.inf, 0))

    if profile.range and (values := _numbers(schema, features, name)) is not None:
        yield of_kind(MISSING, np.isnan(values))
        surprise = profile.range.surprise(values)
        outside, in_tail = surprise > 0, min(TAIL_ROWS / max(profile.rows, 1), 1 / 4)
        yield Unusual(name, OUT_OF_RANGE, outside, outside * (surprise - np.log(in_tail)))
        return
    is_unknown = ~schema.view(features, name).reshape(len(table), -1).any(axis=1)
    is_missing = is_unknown & numbers.is_missing(table.cells[name])
    yield of_kind(MISSING, is_missing)
    yield of_kind(UNSEEN, is_unknown & ~is_missing)


def _estimated_profiles(folder: Path, schema: Schema) -> dict[str, Profile]:
    """For a run that is older than this check, or whose training has not ended.

    Its schema has the ranges and the categories, but not how often a cell was missing or rare.
    """
    try:
        results = json.loads((folder / "results.json").read_bytes())
        metric = "rmse" if schema.label.task == "regression" else "loss"
        errors = results["validation"][metric], results["baseline"][metric]
        names = columns_that_matter(results["importance"], *errors)
    except (OSError, ValueError, LookupError):
        names = list(schema.columns)
    profiles = {}
    for name in names:
        counts, span = {MISSING: 100.0, UNSEEN: 25.0, OUT_OF_RANGE: 2.0}, None
        if name in schema.numeric:
            knots = np.array(schema.numeric[name].knots)
            span = Range.of(knots)
            if _is_time(schema, name, knots):
                span = dataclasses.replace(span, high=np.inf)
        if name not in schema.dates:
            profiles[name] = Profile(100, counts, span)
    return profiles
