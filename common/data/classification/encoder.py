"""The files of a pretrained sentence encoder: its sizes, its tokenizer and its weights."""

import json
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import numpy as np
import tokenizers

from common.base.errors import UserError
from common.data.pretrained import hub, pinning
from common.data.pretrained.tensors import Tensors
from common.nn.bert import BertConfig

MAX_TOKENS = 32_768  # The limit for one text, because all of its windows are in memory at once.

_FILES = (
    *("config.json", "tokenizer.json", *hub.WEIGHT_FILES),
    *("modules.json", "sentence_bert_config.json", "1_Pooling/config.json"),
)
# The options that change the computation, with their implemented values. Each may be absent.
_IMPLEMENTED = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "auto_map": None,  # Code from the hub.
    "quantization_config": None,
}
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}


class SentenceEncoder:
    """A BERT model as transformers or sentence-transformers saves it."""

    def __init__(self, name: str, stored: bytes):
        """`name` is the value of --pretrained, and `stored` comes from `identify`."""
        self._name, self.checksum = name, json.loads(stored)["sha256"]
        self.folder = pinning.locate(name, stored, _FILES, partial(_check, name))
        config = hub.read_json(self.folder / "config.json")
        self._tensors = Tensors(self.folder)
        self._stored_names = {_current_name(each): each for each in self._tensors}

        path = self.folder / "tokenizer.json"
        options = hub.read_json(self.folder / "sentence_bert_config.json", optional=True)
        try:
            tokenizer = tokenizers.Tokenizer.from_file(path)
        except (OSError, ValueError) as error:
            raise UserError(f"{path} cannot be read ({error}). Get another copy.") from None
        tokenizer.padding = tokenizer.truncation = None
        self.tokenizer_json, self._tokenizer = tokenizer.to_str().encode(), tokenizer.compile()
        self._lowers = bool(options.get("do_lower_case"))
        if len(around := self._tokenizer.encode("").ids) != 2:
            _refuse(name, "a tokenizer that does not put one token on each side of a text")
        try:
            positions = config["max_position_embeddings"]
            self.config = BertConfig(
                vocabulary=config["vocab_size"],
                width=config["hidden_size"],
                hidden=config["intermediate_size"],
                layers=config["num_hidden_layers"],
                heads=config["num_attention_heads"],
                positions=positions,
                token_types=config.get("type_vocab_size", 2),
                epsilon=config.get("layer_norm_eps", 1e-12),
                window=min(options.get("max_seq_length") or positions, positions),
                pooling=self._pooling(),
                cls_id=int(around[0]),
                sep_id=int(around[1]),
            )
        except KeyError as key:
            raise UserError(f"The config.json of {name} lacks {key}. Get another copy.") from None
        if self._tokenizer.get_vocab_size() > self.config.vocabulary:
            raise UserError(f"The tokenizer of {name} does not fit its weights. Get another copy.")

    @staticmethod
    def identify(name: str) -> bytes:
        """Returns a record of the model's name, revision and checksum, for the run folder."""
        return pinning.identify(name, _FILES, partial(_check, name))

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Returns one of the pretrained tensors, which must have this shape."""
        name = self._stored_names.get(name, name)
        self._tensors.require({name: shape})
        return self._tensors[name].astype(np.float32, copy=False)

    def tokenize(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the token IDs of each text, without [CLS] and [SEP]."""
        given = [text.lower() for text in texts] if self._lowers else list(texts)
        encodings = self._tokenizer.encode_batch(given, add_special_tokens=False)
        ids = [np.array(each.ids, np.int32) for each in encodings]
        for text, tokens in zip(texts, ids, strict=True):
            if len(tokens) > MAX_TOKENS:
                raise UserError(
                    f"The text that begins {text[:60]!r} has {len(tokens):,} tokens, and the "
                    f"limit is {MAX_TOKENS:,}. Shorten it."
                )
        return ids

    def _pooling(self) -> str:
        if (path := self.folder / "modules.json").exists():
            try:
                modules = {
                    each["type"].rpartition(".")[2] for each in json.loads(path.read_bytes())
                }
            except (ValueError, TypeError, KeyError):
                raise UserError(f"{path} is damaged. Get another copy.") from None
            if others := modules - {"Transformer", "Pooling", "Normalize"}:
                _refuse(self._name, f"a {min(others)} module")
        options = hub.read_json(self.folder / "1_Pooling/config.json", optional=True)
        chosen = [key for key, on in options.items() if key.startswith("pooling_mode_") and on]
        modes = "+".join(key.removeprefix("pooling_mode_") for key in chosen)
        mode = str(options.get("pooling_mode") or modes or "mean")
        return _POOLINGS.get(mode) or _refuse(self._name, f"{mode} pooling")


def _current_name(stored: str) -> str:
    """Models with a task head have a prefix, and old ones use TensorFlow's names for LayerNorm."""
    return stored.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")


def _check(name: str, config: hub.Json) -> None:
    for option, value in _IMPLEMENTED.items():
        if config.get(option, value) != value:
            _refuse(name, f"{option}={config[option]}")


def _refuse(name: str, what: str) -> NoReturn:
    raise UserError(
        f"{name} has {what}, which is not implemented.\nGive --pretrained a sentence encoder with "
        "the plain BERT architecture, such as sentence-transformers/all-MiniLM-L6-v2."
    )
