"""A Llama with random weights, as transformers would save it. Each byte is a token."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.support import SAMPLES

SPECIALS = ["<|start|>", "<|end|>"]
START, END = 256, 257
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role[0] }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>a\n{% endif %}"
)
CONFIG = {
    **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16"},
    **{"vocab_size": 260, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512},
    **{"tie_word_embeddings": True, "eos_token_id": END},
}


def write(folder, seed=0, template=TEMPLATE, **changes):
    folder.mkdir(exist_ok=True)
    config = CONFIG | changes
    files = {
        "config.json": config,
        "tokenizer.json": tokenizer(),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|end|>",
            "chat_template": template,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    save_file(weights(config, seed), folder / "model.safetensors", {"format": "pt"})
    return folder


def flags(folder):
    """Those that fine-tune one, written to `folder`, in a moment."""
    data = f"--data={SAMPLES}/faq.csv"
    return [f"--pretrained={write(folder)}", data, "--max_length=128", "--rank=2", "--max_tokens=4"]


def weights(config, seed):
    head = config.get("head_dim", 8)
    block = {
        **{"self_attn.q_proj": (4 * head, 32), "self_attn.o_proj": (32, 4 * head)},
        **{"self_attn.k_proj": (2 * head, 32), "self_attn.v_proj": (2 * head, 32)},
        **{"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32), "mlp.down_proj": (32, 48)},
        **{"input_layernorm": (32,), "post_attention_layernorm": (32,)},
    }
    shapes = {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in block.items()}
    shapes |= {"model.embed_tokens": (260, 32), "model.norm": (32,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head": (260, 32)}
    random = np.random.default_rng(seed)
    return {
        f"{name}.weight": random.normal(len(shape) == 1, 0.2, shape).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }


def tokenizer():
    """GPT-2's alphabet gives each byte a printable character."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
    switches = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": id_, "content": content, "special": True, **switches}
            for id_, content in enumerate(SPECIALS, START)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
