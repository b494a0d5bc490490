"""A Llama's weights, on disk and as variables. Matrices with the same input are fused into one.

A weight's name is its role, such as `embedding`, and for a block also its number: `mlp_in.3`.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from common.base.backend import keras, tf
from common.data.pretrained.config import LlamaConfig
from common.data.pretrained.tensors import Shape, Tensors

Layout = dict[str, dict[str, Shape]]

_HALF_TYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16}


def layout(config: LlamaConfig) -> Layout:
    """Maps each weight to the stored tensors that it fuses. A matrix is [outputs, inputs]."""
    width, hidden = config.width, config.hidden
    queries, keys = config.heads * config.head_width, config.key_heads * config.head_width
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    block: Layout = {
        "attention_norm": {"input_layernorm.weight": (width,)},
        "attention_in": {f"{name}.weight": (size, width) for name, size in qkv.items()},
        "attention_out": {"self_attn.o_proj.weight": (width, queries)},
        "mlp_norm": {"post_attention_layernorm.weight": (width,)},
        "mlp_in": {f"mlp.{name}_proj.weight": (hidden, width) for name in ("gate", "up")},
        "mlp_out": {"mlp.down_proj.weight": (width, hidden)},
    }
    if config.family == "qwen2":
        block["attention_in_bias"] = {f"{name}.bias": (size,) for name, size in qkv.items()}
    if config.family == "qwen3":
        block["query_norm"] = {"self_attn.q_norm.weight": (config.head_width,)}
        block["key_norm"] = {"self_attn.k_norm.weight": (config.head_width,)}
    found: Layout = {
        "embedding": {"model.embed_tokens.weight": (config.vocabulary, width)},
        "norm": {"model.norm.weight": (width,)},
    }
    if not config.is_tied:
        found["head"] = {"lm_head.weight": (config.vocabulary, width)}
    for i in range(config.layers):
        for name, parts in block.items():
            found[f"{name}.{i}"] = {f"model.layers.{i}.{k}": v for k, v in parts.items()}
    return found


def stored_shapes(config: LlamaConfig) -> dict[str, Shape]:
    return {key: shape for parts in layout(config).values() for key, shape in parts.items()}


def unfused(
    values: Mapping[str, np.ndarray], config: LlamaConfig
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the weights as transformers names them, in the order of `stored_shapes`."""
    for name, parts in layout(config).items():
        ends = np.cumsum([shape[0] for shape in parts.values()])
        yield from zip(parts, np.split(values[name], ends[:-1]), strict=True)


def write(values: Mapping[str, np.ndarray], config: LlamaConfig, path: Path) -> None:
    """Writes a float32 safetensors file. The library would need all weights in memory at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in stored_shapes(config).items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, value in unfused(values, config):
            file.write(np.ascontiguousarray(value, "<f4").data)


class _Computed(Mapping[str, np.ndarray]):
    """Weights by name, as float32. Each is computed on access, so that memory holds only one."""

    def __init__(self, config: LlamaConfig, compute: Callable[[str], np.ndarray]):
        self._layout, self._compute = layout(config), compute

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(self._compute(name), np.float32)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout)

    def __len__(self) -> int:
        return len(self._layout)


class Weights(_Computed):
    """The weights in a model's folder."""

    def __init__(self, folder: Path, config: LlamaConfig):
        super().__init__(config, self.as_stored)
        self._tensors = tensors = Tensors(folder)
        unused = [name for name in tensors if not name.endswith(("inv_freq", "lm_head.weight"))]
        tensors.require({**dict.fromkeys(unused), **stored_shapes(config)})
        types = {tensors.types[name] for name, shape in tensors.shapes.items() if len(shape) == 2}
        self.matrix_type = _HALF_TYPES.get("".join(types), np.float32)

    def as_stored(self, name: str) -> np.ndarray:
        return np.concatenate([self._tensors[key] for key in self._layout[name]])


class LlamaVariables:
    """A Llama's weights as variables, by role. A role's weights in all blocks form one variable.

    Frozen matrices keep the type that they are stored in, which is usually bfloat16. Frozen weights
    are plain `tf.Variable`s, which Keras does not count, so they stay out of its checkpoints.
    """

    def __init__(self, weights: Weights, config: LlamaConfig, trainable: bool):
        self._weights, self._config, self._trainable = weights, config, trainable
        self.by_role: dict[str, keras.Variable] = {}
        for role in dict.fromkeys(name.partition(".")[0] for name in weights):
            if trainable:
                variable = keras.Variable(self._stored(role), autocast=False, name=role)
            else:
                variable = tf.Variable(self._stored(role), trainable=False, name=role)
            self.by_role[role] = variable
        self.by_role.setdefault("head", self.by_role["embedding"])

    def _stored(self, role: str) -> np.ndarray:
        names = [name for name in self._weights if name.partition(".")[0] == role]
        first = self._weights.as_stored(names[0])
        dtype = np.float32 if self._trainable or first.ndim == 1 else self._weights.matrix_type
        if names == [role]:
            return first.astype(dtype, copy=False)
        stack = np.empty((len(names), *first.shape), dtype)
        for i, name in enumerate(names):
            stack[i] = self._weights.as_stored(name)
        return stack

    def reload(self) -> None:
        """Gives the variables their pretrained values again."""
        for variable in self.by_role.values() if self._trainable else ():
            variable.assign(self._stored(variable.name))

    def merged(self, updates: Mapping[str, Callable[[int], tf.Tensor]]) -> Mapping[str, np.ndarray]:
        """Returns the values by name. `updates[role](block)` is added to that block's matrix."""

        def value(name: str) -> np.ndarray:
            role, _, block = name.partition(".")
            variable = self.by_role[role]
            plain = np.asarray(variable[int(block)] if block else variable.numpy(), np.float32)
            return plain + np.asarray(updates[role](int(block))) if role in updates else plain

        return _Computed(self._config, value)
