"""What has changed for stored runs of the finetune recipe."""

from pathlib import Path

from common.base.flags import Value
from common.training.migrations.renaming import Weights, renamed

FORMER_FLAGS: dict[str, Value] = {"reword": 0.0}


def settings(saved: dict[str, Value], assets: Path) -> dict[str, Value]:
    return saved


def weights(values: Weights) -> list[Weights]:
    """Each way to give an earlier checkpoint's weights their current names."""
    names = {
        f"model/adapters/{matrix}_{old}.0": f"model/lora/{matrix}_{new}.0"
        for matrix in ("attention_in", "attention_out", "mlp_in", "mlp_out")
        for old, new in (("down", "a"), ("up", "b"))
    }
    return [renamed(values, names)]
