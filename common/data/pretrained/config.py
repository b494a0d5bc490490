"""Reads a model's sizes from its config.json, and refuses options that are not implemented.

Qwen2, Qwen3 and Mistral are each a Llama with one addition, so `LlamaConfig` describes them all.
"""

import math
from dataclasses import dataclass

import numpy as np

from common.base.errors import UserError
from common.data.pretrained.hub import Json

TEXT_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)
# Each family, with the defaults that transformers gives it.
_FAMILIES: dict[str, Json] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": {"max_position_embeddings": 32_768},
    "qwen3": {"max_position_embeddings": 32_768, "head_dim": 128},
}
# The options that change the computation, with their implemented values. Each may be absent.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "model_type": tuple(_FAMILIES),
    "architectures": tuple([f"{family.title()}ForCausalLM"] for family in _FAMILIES),
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "rope_type": ("default", "llama3"),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "use_sliding_window": (False,),
    "sliding_window": (),
    "layer_types": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "quantization_config": (),
    "auto_map": (),  # Code from the hub.
}


@dataclass(frozen=True)
class LlamaConfig:
    family: str  # The model_type in config.json.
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
    window: int  # The number of tokens that a token attends to, or 0 for all.
    theta: float  # The base of the rotary embedding's frequencies.
    frequencies: tuple[float, ...]  # The rotary embedding's frequencies, [head_width / 2].


def parse(config: Json, name: str) -> LlamaConfig:
    family = str(config.get("model_type") or "llama")
    config = {**_FAMILIES.get(family, {}), **config}
    rope_key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = {"rope_theta": config.get("rope_theta", 10_000), **(config.get(rope_key) or {})}
    options = {**config, "rope_type": rope.get("type"), **rope}
    if family != "llama":  # Mistral's is implemented. Qwen's applies only with use_sliding_window.
        options.pop("sliding_window", None)
    if family != "mistral" and set(options.get("layer_types") or ()) == {"full_attention"}:
        del options["layer_types"]
    for option, values in _IMPLEMENTED.items():
        if options.get(option) not in (None, *values):
            within = f"{rope_key}." if option == "rope_type" else ""
            raise UserError(
                f"{name} has {within}{option}={options[option]}, which is not implemented.\n"
                "Give --pretrained a Llama, Mistral, Qwen2 or Qwen3 model without it, such as "
                "SmolLM2."
            )
    try:
        heads = config["num_attention_heads"]
        head_width = config.get("head_dim") or config["hidden_size"] // heads
        return LlamaConfig(
            family=family,
            vocabulary=config["vocab_size"],
            width=config["hidden_size"],
            hidden=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            key_heads=config.get("num_key_value_heads") or heads,
            head_width=head_width,
            epsilon=config.get("rms_norm_eps", 1e-6),
            is_tied=config.get("tie_word_embeddings", False),
            positions=config["max_position_embeddings"],
            window=(config["sliding_window"] or 0) if family == "mistral" else 0,
            theta=float(rope["rope_theta"]),
            frequencies=tuple(_frequencies(rope, head_width).tolist()),
        )
    except KeyError as key:
        raise UserError(f"The config.json of {name} lacks {key}. Get another copy.") from None


def plain_frequencies(theta: float, head_width: int) -> np.ndarray:
    return theta ** -(np.arange(0, head_width, 2) / head_width)


def _frequencies(rope: Json, head_width: int) -> np.ndarray:
    plain = plain_frequencies(float(rope["rope_theta"]), head_width)
    if rope.get("rope_type", rope.get("type")) != "llama3":
        return plain
    # Llama 3 lowers the frequencies that complete few rotations within its original context.
    turns = plain * rope["original_max_position_embeddings"] / (2 * math.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return plain * (kept + (1 - kept) / rope["factor"])
