"""A Llama with random weights, as transformers would save it. Each byte is a token."""

import json
import string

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
    **{"model_type": "llama", "torch_dtype": "bfloat16"},
    **{"vocab_size": 260, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512},
    **{"tie_word_embeddings": True, "eos_token_id": END},
}
LLAMA_3_ROPE = {
    **{"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64},
    **{"low_freq_factor": 1.0, "high_freq_factor": 4.0},
}
# The changes to CONFIG for each kind of model that the recipe loads.
FAMILIES = {
    "llama": {},
    "llama3": {"tie_word_embeddings": False, "head_dim": 16, "rope_scaling": LLAMA_3_ROPE},
    "mistral": {"model_type": "mistral", "tie_word_embeddings": False, "sliding_window": 24},
    "qwen2": {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "rope_theta": 1e6},
}
PADDING_AND_TRUNCATION = {  # As some published tokenizer.json files store them.
    "padding": {
        **{"strategy": {"Fixed": 99}, "direction": "Left", "pad_to_multiple_of": None},
        **{"pad_id": END, "pad_type_id": 0, "pad_token": "<|end|>"},
    },
    "truncation": {"max_length": 9, "direction": "Right", "strategy": "LongestFirst", "stride": 0},
}


def write(folder, seed=0, template=TEMPLATE, **changes):
    folder.mkdir(exist_ok=True)
    config = CONFIG | changes
    config["architectures"] = [f"{config['model_type'].title()}ForCausalLM"]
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
    if config["model_type"] == "qwen3":
        block |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    table = config["vocab_size"], 32
    shapes = {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in block.items()}
    shapes |= {"model.embed_tokens": table, "model.norm": (32,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head": table}
    random = np.random.default_rng(seed)
    values = {f"{name}.weight": random.normal(len(s) == 1, 0.2, s) for name, s in shapes.items()}
    if config["model_type"] == "qwen2":
        biased = [name for name in shapes if name.endswith(("q_proj", "k_proj", "v_proj"))]
        values |= {f"{name}.bias": random.normal(0, 0.5, shapes[name][0]) for name in biased}
    return {name: value.astype(ml_dtypes.bfloat16) for name, value in values.items()}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_with_merges(folder, **changes):
    """llama.cpp refuses a tokenizer that has no merges."""
    stored = tokenizer()
    stored["model"]["vocab"] |= {SPECIALS[0]: START, SPECIALS[1]: END, "ea": 258, "tea": 259}
    stored["model"]["merges"] = [["e", "a"], ["t", "ea"]]
    edit(write(folder, **changes) / "tokenizer.json", **stored)
    return folder


def write_like_llama_2(folder, settings, **changes):
    """Its tokenizer is SentencePiece's, converted. `settings` go into tokenizer_config.json."""
    merges = [["▁", "t"], ["e", "a"], ["▁t", "ea"], ["▁", "["], ["I", "N"], ["▁", "▁"]]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*map("".join, merges), "▁", *string.ascii_letters, *"[]/.?"]
    template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
        "{% else %}{{ bos_token + '[INST] ' + m.content + ' [/INST]' }}{% endif %}{% endfor %}"
    )
    write(folder, template=template, vocab_size=len(tokens), eos_token_id=2, **changes)
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    prefix = {"type": "Prepend", "prepend": "▁"}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        *({"type": "ByteFallback"}, {"type": "Fuse"}),
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    model = {"type": "BPE", "byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
    edit(
        folder / "tokenizer.json",
        added_tokens=_special(tokens[:3], 0),
        normalizer={"type": "Sequence", "normalizers": [prefix, space]},
        pre_tokenizer=None,
        decoder={"type": "Sequence", "decoders": decoders},
        model=model | {"vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges},
    )
    names = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    edit(folder / "tokenizer_config.json", **names | settings)
    return folder


def _special(tokens, first_id):
    switches = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return [
        {"id": id_, "content": content, "special": True, **switches}
        for id_, content in enumerate(tokens, first_id)
    ]


def tokenizer():
    """GPT-2's alphabet gives each byte a printable character."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": _special(SPECIALS, START),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
