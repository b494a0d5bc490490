"""Reads and writes a Llama's safetensors files. Matrices with the same input are fused into one."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401 (Teaches NumPy bfloat16.)
import numpy as np
import safetensors
import safetensors.numpy

from common.base.backend import keras, tf
from common.base.errors import UserError
from common.data.pretrained import hub
from common.data.pretrained.config import LlamaConfig

Shape = tuple[int, ...]


def _layout(config: LlamaConfig) -> dict[str, dict[str, Shape]]:
    """Maps each weight to the stored tensors that it fuses. A matrix is [outputs, inputs]."""
    width, hidden = config.width, config.hidden
    queries, keys = config.heads * config.head_width, config.key_heads * config.head_width
    block: dict[str, dict[str, Shape]] = {
        "attention_norm": {"input_layernorm": (width,)},
        "attention_in": {
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
        },
        "attention_out": {"self_attn.o_proj": (width, queries)},
        "mlp_norm": {"post_attention_layernorm": (width,)},
        "mlp_in": {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width)},
        "mlp_out": {"mlp.down_proj": (width, hidden)},
    }
    layout: dict[str, dict[str, Shape]] = {
        "embedding": {"model.embed_tokens.weight": (config.vocabulary, width)},
        "norm": {"model.norm.weight": (width,)},
    }
    if not config.is_tied:
        layout["head"] = {"lm_head.weight": (config.vocabulary, width)}
    for i in range(config.layers):
        for name, parts in block.items():
            layout[f"{name}.{i}"] = {f"model.layers.{i}.{k}.weight": v for k, v in parts.items()}
    return layout


class Weights(Mapping[str, np.ndarray]):
    """The weights by name. Each one is read from disk on access, as float32."""

    def __init__(self, folder: Path, config: LlamaConfig):
        self._layout, self._paths = _layout(config), {}
        stored = {}
        for path in hub.weight_paths(folder):
            with _opened(path) as file:
                for key in file.keys():  # noqa: SIM118 (It is not a dict.)
                    self._paths[key], stored[key] = path, tuple(file.get_slice(key).get_shape())
        if not stored:
            raise UserError(
                f"{folder} has no model.safetensors. Other formats can run code, and are not read. "
                "Convert the model with `save_pretrained` in transformers."
            )
        wanted = {key: shape for parts in self._layout.values() for key, shape in parts.items()}
        derived = {key for key in stored if key.endswith(("inv_freq", "lm_head.weight"))}
        for key in sorted(wanted.keys() | (stored.keys() - derived)):
            if stored.get(key) != wanted.get(key):
                raise UserError(
                    f"In {folder}, {key} is {stored.get(key, 'absent')}, but config.json implies "
                    f"that it is {wanted.get(key, 'absent')}. Get another copy or another model."
                )

    def __getitem__(self, name: str) -> np.ndarray:
        parts = []
        for key in self._layout[name]:
            with _opened(self._paths[key]) as file:
                parts.append(file.get_tensor(key))
        return np.concatenate(parts).astype(np.float32)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout)

    def __len__(self) -> int:
        return len(self._layout)

    def write(self, values: Mapping[str, np.ndarray], path: Path) -> None:
        """Saves other values for these weights, under the names that transformers reads."""
        tensors: dict[str, np.ndarray] = {}
        for name, parts in self._layout.items():
            ends = np.cumsum([shape[0] for shape in parts.values()])
            tensors |= zip(parts, np.split(values[name], ends[:-1]), strict=True)
        # safetensors makes its file readable only by the owner. A copy follows the umask.
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            safetensors.numpy.save_file(tensors, Path(scratch, path.name), {"format": "pt"})
            shutil.copyfile(Path(scratch, path.name), path)


class LlamaVariables:
    """A Llama's weights as variables.

    Frozen weights are plain `tf.Variable`s. Keras does not count those among a model's variables,
    so they stay out of its checkpoints.
    """

    def __init__(self, weights: Weights, config: LlamaConfig, trainable: bool):
        self._by_name = {
            name: keras.Variable(value, autocast=False, name=name)
            if trainable
            else tf.Variable(value, trainable=False, name=name)
            for name, value in weights.items()
        }
        self.embedding, self.norm = self._by_name["embedding"], self._by_name["norm"]
        self.head = self._by_name["embedding" if config.is_tied else "head"]
        self.blocks: list[dict[str, keras.Variable]] = [{} for _ in range(config.layers)]
        for name, variable in self._by_name.items():
            role, _, block = name.partition(".")  # Such as "mlp_in.3".
            if block:
                self.blocks[int(block)][role] = variable

    def values(self) -> dict[str, np.ndarray]:
        return {name: variable.numpy() for name, variable in self._by_name.items()}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[safetensors.safe_open]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Get another copy.") from None
