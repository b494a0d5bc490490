"""Writes the files of an export, so that another program answers as --mode=chat does."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from common.base import console, exports
from common.base.errors import UserError
from common.data.messages import Message
from common.data.pretrained import gguf_file, hub, modelfile, weights
from common.data.pretrained.chat_format import ChatFormat
from common.data.pretrained.config import TEXT_FILES, LlamaConfig
from common.data.pretrained.settings import TOP_K, GenerationSettings

# If the user has added or edited one of these files, a later export keeps the user's version.
_CUSTOMIZABLE = ("chat_template.jinja", "generation_config.json", "Modelfile")
# This goes in front of a chat template. Jinja drops the line break at its end.
_DEFAULT_SYSTEM = (
    "{%% if not messages | selectattr('role', 'equalto', 'system') | list %%}"
    "{%% set messages = [{'role': 'system', 'content': %s}] + messages %%}"
    "{%% endif %%}\n"
)


def write(
    base: Path,
    config: LlamaConfig,
    origin: Mapping[str, str],
    values: Mapping[str, np.ndarray],
    target: Path,
    system: str,
    settings: GenerationSettings,
) -> None:
    """Exports the model in the folder `base` with other weights, in the --export_format."""
    if target.resolve() == base.resolve():
        raise UserError(f"{target} holds this run's base model. Choose another --export_dir.")
    with exports.replacing(target, _CUSTOMIZABLE) as scratch:
        if settings.export_format == "gguf":
            with tempfile.TemporaryDirectory(dir=scratch) as name:
                _write_text_files(base, Path(name), origin, system, settings)
                gguf_file.write(Path(name), config, values, scratch / "model.gguf", settings)
                text = modelfile.text(ChatFormat(Path(name)), config, system, settings)
            (scratch / "Modelfile").write_text(text, "utf-8")
        else:
            _write_text_files(base, scratch, origin, system, settings)
            weights.write(values, config, scratch / "model.safetensors")
    users = "llama.cpp and Ollama" if settings.export_format == "gguf" else "transformers"
    console.say(f"Exported a model for {users} to {target}.")


def _write_text_files(
    base: Path, folder: Path, origin: Mapping[str, str], system: str, settings: GenerationSettings
) -> None:
    for name in (*TEXT_FILES, *hub.UNREAD_FILES):
        if (base / name).exists():
            shutil.copyfile(base / name, folder / name)
    config = hub.read_json(base / "config.json")
    dtypes = {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    _write_json(folder / "config.json", {**config, **dtypes, "fine_tuned_from": origin})
    _set_default_system(folder, system)
    _set_generation_defaults(folder, settings)


def _set_default_system(folder: Path, system: str) -> None:
    """Makes the chat template add this system prompt to messages that have none."""
    if not system:
        return
    question = Message("user", "Hello")
    expected = ChatFormat(folder).prompt([Message("system", system), question])

    prefix = _DEFAULT_SYSTEM % json.dumps(system, ensure_ascii=False)
    if (path := folder / "chat_template.jinja").exists():
        path.write_text(prefix + path.read_text("utf-8"), "utf-8")
    config = hub.read_json(path := folder / "tokenizer_config.json")
    if template := config.get("chat_template"):
        if isinstance(template, list):
            template = [each | {"template": prefix + each["template"]} for each in template]
        else:
            template = prefix + template
        _write_json(path, {**config, "chat_template": template})

    if ChatFormat(folder).prompt([question]) != expected:
        raise UserError(
            "An export would read the system prompt differently than chat does, probably because "
            "the prompt spells out a special token.\nPass the prompt without it, in --system."
        )


def _set_generation_defaults(folder: Path, settings: GenerationSettings) -> None:
    """Replaces the base model's sampling options, which chat does not use, with the flags."""
    path = folder / "generation_config.json"
    base = hub.read_json(path, optional=True)
    config = {key: value for key, value in base.items() if key.endswith("_token_id")}
    config["eos_token_id"] = sorted(id_ for id_ in ChatFormat(folder).ends if id_ is not None)
    config |= {"max_new_tokens": settings.max_tokens, "do_sample": settings.temperature > 0}
    if settings.temperature > 0:
        config |= {"temperature": settings.temperature, "top_p": settings.top_p, "top_k": TOP_K}
    _write_json(path, config)


def _write_json(path: Path, content: Mapping[str, object]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
