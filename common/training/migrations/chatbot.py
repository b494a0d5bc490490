"""What has changed for stored runs of the chatbot recipe."""

from pathlib import Path

from common.base.flags import Value
from common.training.migrations.renaming import Weights

FORMER_FLAGS: dict[str, Value] = {}


def settings(saved: dict[str, Value], assets: Path) -> dict[str, Value]:
    return saved


def weights(values: Weights) -> list[Weights]:
    """Each way to give an earlier checkpoint's weights their current names."""
    return []
