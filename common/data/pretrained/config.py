"""Reads a Llama's sizes from its config.json, and refuses options that are not implemented."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.base.errors import UserError
from common.data.pretrained.hub import Json

TEXT_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)

# The options that change the computation, with their implemented values. Each may be absent.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "model_type": ("llama",),
    "architectures": (["LlamaForCausalLM"],),
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "rope_type": ("default", "llama3"),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "sliding_window": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "quantization_config": (),
    "auto_map": (),  # Code from the hub.
}


@dataclass(frozen=True)
class LlamaConfig:
    vocabulary: int
    width: int
    hidden: int  # The inner width of the MLP.
    layers: int
    heads: int
    key_heads: int
    head_width: int
    epsilon: float
    is_tied: bool  # The embedding is also the output layer.
    positions: int  # The context length, in tokens.
    frequencies: tuple[float, ...]  # The rotary embedding's frequencies, [head_width / 2].


def parse(config: Json, name: str) -> LlamaConfig:
    rope_key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = {"rope_theta": config.get("rope_theta", 10_000), **(config.get(rope_key) or {})}
    options = {**config, "rope_type": rope.get("type"), **rope}
    for option, values in _IMPLEMENTED.items():
        if options.get(option) not in (None, *values):
            within = f"{rope_key}." if option == "rope_type" else ""
            raise UserError(
                f"{name} has {within}{option}={options[option]}, which is not implemented.\n"
                "Give --pretrained a model with the plain Llama architecture, such as SmolLM2."
            )
    try:
        heads = config["num_attention_heads"]
        head_width = config.get("head_dim") or config["hidden_size"] // heads
        return LlamaConfig(
            vocabulary=config["vocab_size"],
            width=config["hidden_size"],
            hidden=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            key_heads=config.get("num_key_value_heads") or heads,
            head_width=head_width,
            epsilon=config.get("rms_norm_eps", 1e-6),
            is_tied=config.get("tie_word_embeddings", False),
            positions=config.get("max_position_embeddings", 2048),
            frequencies=tuple(_frequencies(rope, head_width).tolist()),
        )
    except KeyError as key:
        raise UserError(f"The config.json of {name} lacks {key}. Get another copy.") from None


def _frequencies(rope: Json, head_width: int) -> np.ndarray:
    plain = float(rope["rope_theta"]) ** -(np.arange(0, head_width, 2) / head_width)
    if rope.get("rope_type", rope.get("type")) != "llama3":
        return plain
    # Llama 3 lowers the frequencies that complete few rotations within its original context.
    turns = plain * rope["original_max_position_embeddings"] / (2 * math.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return plain * (kept + (1 - kept) / rope["factor"])


def text_paths(folder: Path) -> list[Path]:
    return [folder / name for name in TEXT_FILES if (folder / name).exists()]
