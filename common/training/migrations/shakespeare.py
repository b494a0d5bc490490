"""What has changed for stored runs of the shakespeare recipe."""

from pathlib import Path

from common.base.flags import Value
from common.training.migrations.renaming import Weights, renamed

FORMER_FLAGS: dict[str, Value] = {"lookback": 0, "copy_gate": True, "output_scale": 4.0}


def settings(saved: dict[str, Value], assets: Path) -> dict[str, Value]:
    """--ngram=1 also turned off --lookback."""
    return saved | {"lookback": 0} if saved.get("ngram") == 1 else saved


def weights(values: Weights) -> list[Weights]:
    """Each way to give an earlier checkpoint's weights their current names."""
    names = {
        "model/char_rnn/embedding.0": "model/embedding/embeddings.0",
        "model/char_rnn/lengths.0": "model/repeat_embedding/lengths.0",
        "model/char_rnn/guesses.0": "model/repeat_embedding/next_ids.0",
        "model/char_rnn/dense/kernel.1": "model/char_rnn/copy_gate/dense/kernel.0",
        "model/char_rnn/dense/bias.1": "model/char_rnn/copy_gate/dense/bias.0",
    }
    return [renamed(values, names)]
