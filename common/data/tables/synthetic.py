"""A synthetic table with Adult's columns, for a first run with no network. Nobody in it is real."""

import numpy as np

from common.data.catalogue import adult

NAME = "the synthetic table"  # The `path` of the table that holds these rows.

_SCHOOLING = {"11th": 7, "HS-grad": 9, "Some-college": 10, "Bachelors": 13, "Masters": 14}
_JOB_EFFECTS = {"Exec-managerial": 0.9, "Prof-specialty": 0.6, "Sales": 0.1, "Other-service": -1.2}


def synthetic_census(rows: int, seed: int = 0) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)

    def pick(*options: str) -> np.ndarray:
        return random.choice(options, rows)

    def rarely(share: float, *values: int) -> np.ndarray:
        return random.choice(values, rows) * (random.random(rows) < share)

    age = np.minimum(17 + random.gamma(2.5, 9, rows).astype(int), 90)
    education, occupation = pick(*_SCHOOLING), pick(*_JOB_EFFECTS)
    years = np.array([_SCHOOLING[level] for level in education])
    married = random.random(rows) < np.minimum((age - 15) / 35, 0.65)
    gain = rarely(0.08, 2000, 5000, 7700, 15000)
    hours = random.normal(40, 10, rows).clip(1, 99).astype(int)
    gender = pick("Female", "Male")
    odds = np.array([_JOB_EFFECTS[job] for job in occupation]) + 2.3 * married + 4 * (gain > 7000)
    odds += 0.4 * (years - 10) - ((age - 50) / 18) ** 2 + 0.04 * (hours - 40) - 2.6
    columns = (
        age,
        pick("Private", "Private", "Self-emp-inc", "State-gov", "?"),
        random.integers(20_000, 500_000, rows),
        education,
        years,
        np.where(married, "Married-civ-spouse", pick("Never-married", "Divorced")),
        occupation,
        np.where(married, np.where(gender == "Male", "Husband", "Wife"), "Not-in-family"),
        pick("White", "Black", "Asian-Pac-Islander", "Other"),
        gender,
        gain,
        rarely(0.05, 1600, 1900),
        hours,
        pick("United-States", "Mexico", "Canada"),
        np.where(odds > random.logistic(size=rows), ">50K", "<=50K"),
    )
    return dict(zip(adult.COLUMNS, columns, strict=True))
