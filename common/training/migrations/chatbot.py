"""What has changed for stored runs of the chatbot recipe."""

import re
from pathlib import Path

from common.base.flags import Value
from common.training.migrations.renaming import Weights, renamed

FORMER_FLAGS: dict[str, Value] = {
    "embedding_shortcut": True,
    "layer_norm": True,
    "tie_embeddings": True,
    "prompt_dropout": 0.05,
    "relevance": 0.85,
    "no_repeat_ngram": 3,
    "length_penalty": 0.0,
}

# Why this release may read other data than an earlier one did from the same dialogue file.
READER_CHANGES = (
    "The dialogue reader has been corrected since this run began. It no longer misreads weights, "
    "tool calls, preferences and chat exports, and for fine-tuning it keeps line breaks, "
    "indentation and long replies."
)


def settings(saved: dict[str, Value], assets: Path) -> dict[str, Value]:
    return saved


def weights(values: Weights) -> list[Weights]:
    """Each way to give an earlier checkpoint's weights their current names."""
    root = "model/seq2_seq"
    names = {
        f"{root}/embedding.0": "model/embedding/embeddings.0",
        f"{root}/bias.0": "model/output_layer/bias.0",
    }
    # Layers of one kind were numbered through the whole model, starting with the encoder's.
    depth = sum(key.startswith(root) and "/recurrent_kernel." in key for key in values) // 2
    in_encoder = {"stack": depth, "dense": 1, "layer_normalization": 0}
    for key in values:
        match = re.fullmatch(rf"{root}/((\w+)/.+)\.(\d+)", key)
        if match and match[2] in in_encoder:
            path, number, count = match[1], int(match[3]), in_encoder[match[2]]
            side, number = ("encoder", number) if number < count else ("decoder", number - count)
            names[key] = f"{root}/{side}/{path}.{number}"
    return [renamed(values, names)]
