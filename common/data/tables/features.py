"""What a model of a table needs to know to build its layers: sizes, crosses and widths."""

import re

import numpy as np

from common.base.errors import UserError
from common.data.tables.names import names_in
from common.data.tables.schema import AnyFeatures, Features, FeaturesWithText, Schema

ADULT_CROSSES = "education:occupation,age:education:occupation"


def category_sizes(schema: Schema) -> list[int]:
    """The number of ids in each categorical column. Id 0 is for missing and unknown values."""
    return [len(values) + 1 for values in schema.categorical.values()]


def example_features(schema: Schema) -> AnyFeatures:
    """A batch of one row, to create a model's weights with."""
    numbers = np.zeros((1, len(schema.numeric)), np.float32)
    categories = np.zeros((1, len(schema.categorical)), np.int32)
    words = np.zeros((1, sum(text.width for text in schema.text.values())), np.int32)
    if words.size:
        return FeaturesWithText(numbers, categories, words)
    return Features(numbers, categories)


def parse_crosses(listed: str, schema: Schema) -> list[list[str]]:
    """Parses --crosses. The default, `ADULT_CROSSES`, applies only where its columns exist."""
    inputs = {*schema.numeric, *schema.categorical}
    crosses = [names_in(cross.replace(":", ","), inputs) for cross in listed.split(",") if cross]
    if len(crosses) > 1000 or any(len(cross) > 16 for cross in crosses):
        raise UserError("--crosses must list at most 1,000 crosses, each of at most 16 columns.")
    unknown = [name for cross in crosses for name in cross if name not in inputs]
    if unknown and listed != ADULT_CROSSES:
        raise UserError(
            f"--crosses names {unknown[0]}, which is not an input of the model. "
            f"Choose from {', '.join(sorted(inputs))}."
        )
    return [cross for cross in crosses if cross and inputs.issuperset(cross)]


def parse_widths(listed: str) -> list[int]:
    """Parses --hidden_units."""
    if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*)*", listed):
        raise UserError(f"--hidden_units={listed} must be a list of widths, as in 128,64.")
    widths = listed.split(",")
    if len(widths) > 16 or max(map(float, widths)) > 8192:
        raise UserError("--hidden_units must list at most 16 widths, each at most 8,192.")
    return [int(width) for width in widths]
