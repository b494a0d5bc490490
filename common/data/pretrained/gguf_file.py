"""Writes a model as a GGUF file, the format of llama.cpp and Ollama."""

import errno
import os
import re
from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np

from common.base.errors import UserError
from common.data.pretrained import hub, weights
from common.data.pretrained.chat_format import ChatFormat
from common.data.pretrained.config import LlamaConfig, plain_frequencies
from common.data.pretrained.hub import Json
from common.data.pretrained.settings import TOP_K, GenerationSettings

_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_ARCHITECTURES = {"qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3}
# llama.cpp has each way of splitting text into words built in, under a name.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS % r"\p{N}", "ByteLevel"): "qwen2",
    (_WORDS % r"\p{N}{1,3}", "ByteLevel"): "llama-bpe",
    (_CASED_WORDS, "ByteLevel"): "tekken",
}


def context_length(config: LlamaConfig) -> int:
    """llama.cpp has no sliding window for Mistral, so the context ends where that would begin."""
    return min(config.positions, config.window or config.positions)


def write(
    folder: Path,
    config: LlamaConfig,
    values: Mapping[str, np.ndarray],
    path: Path,
    settings: GenerationSettings,
) -> None:
    """`folder` holds the tokenizer and the chat template. Matrices are quantized to Q8_0."""
    architecture = _ARCHITECTURES.get(config.family, gguf.MODEL_ARCH.LLAMA)
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_sampling_temp(settings.temperature)
    writer.add_sampling_top_p(settings.top_p)
    writer.add_sampling_top_k(TOP_K)
    _add_sizes(writer, config)
    _add_tokenizer(writer, folder, config.vocabulary)

    names = gguf.get_tensor_name_map(architecture, config.layers)
    for stored, value in weights.unfused(values, config):
        name = str(names.get_name(stored, try_suffixes=(".weight", ".bias")))
        if architecture == gguf.MODEL_ARCH.LLAMA and re.search(r"\.[qk]_proj\.", stored):
            # llama.cpp rotates adjacent rows, where transformers pairs the halves of a head.
            halves = value.reshape(-1, 2, config.head_width // 2, value.shape[1])
            value = halves.swapaxes(1, 2).reshape(value.shape)
        if value.ndim == 2 and value.shape[1] % gguf.GGML_QUANT_SIZES[_Q8_0][0] == 0:
            writer.add_tensor(name, gguf.quantize(value, _Q8_0), raw_dtype=_Q8_0)
        else:
            writer.add_tensor(name, value)
    slowdown = plain_frequencies(config.theta, config.head_width) / config.frequencies
    if not np.allclose(slowdown, 1):  # Llama 3.
        writer.add_tensor("rope_freqs.weight", slowdown.astype(np.float32))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    except OSError as error:  # NumPy reports a short write without its cause.
        code = error.errno or errno.ENOSPC
        raise OSError(code, os.strerror(code), str(path)) from None
    finally:
        writer.close()


def _add_sizes(writer: gguf.GGUFWriter, config: LlamaConfig) -> None:
    writer.add_vocab_size(config.vocabulary)
    writer.add_context_length(context_length(config))
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.hidden)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.key_heads)
    writer.add_key_length(config.head_width)
    writer.add_value_length(config.head_width)
    writer.add_rope_dimension_count(config.head_width)
    writer.add_rope_freq_base(config.theta)
    writer.add_layer_norm_rms_eps(config.epsilon)


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, vocabulary: int) -> None:
    format, stored = ChatFormat(folder), hub.read_json(folder / "tokenizer.json")
    model = stored["model"]
    if model.get("type") != "BPE":
        raise _unknown_tokenizer()
    is_sentencepiece = bool(model.get("byte_fallback"))
    # The embedding may have more rows than the tokenizer has tokens.
    tokens = [(f"[PAD{id_}]", gguf.TokenType.UNUSED) for id_ in range(vocabulary)]
    for text, id_ in model["vocab"].items():
        is_byte = is_sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", text)
        tokens[id_] = text, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added in stored.get("added_tokens", ()):
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])

    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    if is_sentencepiece:  # It merges the pair whose result has the highest score.
        ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(merges)])}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(text, len(merges))) for text, _ in tokens])
        end = format.named_tokens.get("eos_token", "")
        writer.add_add_space_prefix("▁" in tokens[format.encode(f"{end}a")[1]][0])
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(stored.get("pre_tokenizer") or {}))
        writer.add_token_merges([" ".join(pair) for pair in merges])

    writer.add_chat_template(format.template)
    writer.add_add_bos_token(False)  # If the model needs one, its template writes it.
    bos, eos = (format.id_of(format.named_tokens.get(f"{n}_token", "")) for n in ("bos", "eos"))
    ends = [id_ for id_ in dict.fromkeys([eos, *format.ends]) if id_ is not None]
    writer.add_bos_token_id(ends[0] if bos is None else bos)
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, id_ in zip(adders, ends, strict=False):
        add(id_)


def _pre_tokenizer_name(stored: Json) -> str:
    steps = stored.get("pretokenizers", [stored])
    key = tuple(step.get("pattern", {}).get("Regex", step.get("type")) for step in steps)
    if key not in _PRE_TOKENIZERS or any(step.get("add_prefix_space") for step in steps):
        raise _unknown_tokenizer()
    return _PRE_TOKENIZERS[key]


def _unknown_tokenizer() -> UserError:
    return UserError(
        "This model's tokenizer cannot be written as GGUF here. Export with "
        "--export_format=transformers, and convert that with llama.cpp's convert_hf_to_gguf.py."
    )
