"""A BERT with random weights, as sentence-transformers would save it, and some texts for it."""

import json
import string

import numpy as np
from safetensors.numpy import save_file

TOPICS = {
    "Billing": ["invoice", "refund", "charge", "price"],
    "Delivery": ["parcel", "courier", "late", "address"],
    "Login": ["password", "account", "locked", "email"],
}
FILLERS = ["my", "the", "please", "help", "about"]
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CHARACTERS = string.ascii_lowercase + string.digits
VOCABULARY = [
    *(*SPECIALS, *FILLERS, *(word for words in TOPICS.values() for word in words)),
    *(*CHARACTERS, *(f"##{each}" for each in CHARACTERS), *".,?!"),
]
WINDOW = 16
CONFIG = {
    **{"model_type": "bert", "vocab_size": len(VOCABULARY), "max_position_embeddings": 32},
    **{"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1},
    **{"num_attention_heads": 4, "type_vocab_size": 2, "layer_norm_eps": 1e-12},
}


def write(folder, seed=0, pooling="mean_tokens", **changes):
    (folder / "1_Pooling").mkdir(parents=True, exist_ok=True)
    config = CONFIG | changes
    files = {
        "config.json": config,
        "tokenizer.json": tokenizer(),
        "tokenizer_config.json": {"tokenizer_class": "BertTokenizer"},
        "sentence_bert_config.json": {"max_seq_length": WINDOW},
        "1_Pooling/config.json": {f"pooling_mode_{pooling}": True},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    save_file(weights(config, seed), folder / "model.safetensors", {"format": "pt"})
    return folder


def tickets(count, seed=0):
    """Returns texts with their labels. Each has two filler words, and three of its topic's."""
    random, labels = np.random.default_rng(seed), np.resize(list(TOPICS), count).tolist()
    words = ([*random.choice(FILLERS, 2), *random.choice(TOPICS[label], 3)] for label in labels)
    return [(" ".join(each), label) for each, label in zip(words, labels, strict=True)]


def write_table(path, rows, header="text,label"):
    path.write_text("\n".join([header, *map(",".join, rows)]) + "\n", encoding="utf-8")
    return path


def flags(folder):
    """Those that train a classifier on one, written to `folder`, in a moment."""
    encoder = write(folder)
    return [f"--pretrained={encoder}", f"--data={write_table(folder / 'data.csv', tickets(150))}"]


def weights(config, seed):
    width, hidden = config["hidden_size"], config["intermediate_size"]
    block = {f"attention.self.{name}": (width, width) for name in ("query", "key", "value")}
    block |= {"attention.output.dense": (width, width), "attention.output.LayerNorm": (width,)}
    block |= {"intermediate.dense": (hidden, width), "output.dense": (width, hidden)}
    block |= {"output.LayerNorm": (width,)}
    blocks = range(config["num_hidden_layers"])
    layers = {f"encoder.layer.{i}.{name}": shape for i in blocks for name, shape in block.items()}
    random, found = np.random.default_rng(seed), {}
    for name, shape in (layers | {"embeddings.LayerNorm": (width,)}).items():
        found[f"{name}.weight"] = random.normal(len(shape) == 1, 0.1, shape)
        found[f"{name}.bias"] = random.normal(0, 0.1, shape[0])
    for name, rows in {"word": len(VOCABULARY), "position": 32, "token_type": 2}.items():
        spread = 1 if name == "word" else 0.2
        found[f"embeddings.{name}_embeddings.weight"] = random.normal(0, spread, (rows, width))
    return {name: value.astype(np.float32) for name, value in found.items()}


def tokenizer():
    ids = {token: i for i, token in enumerate(VOCABULARY)}
    switches = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    cleaning = dict.fromkeys(["clean_text", "handle_chinese_chars", "lowercase"], True)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[token], "content": token, "special": True, **switches} for token in SPECIALS
        ],
        "normalizer": {"type": "BertNormalizer", "strip_accents": None, **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            **{"type": "WordPiece", "vocab": ids, "unk_token": "[UNK]"},
            **{"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
        },
    }
