"""Finds or downloads a model's files. Only JSON, templates and safetensors are ever read."""

import json
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from common.base import console
from common.base.errors import UserError
from common.data.pretrained import config
from common.data.pretrained.config import Json

TEXT_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)
WEIGHT_FILES = ("model.safetensors", "model-*-of-*.safetensors")


def snapshot(name: str, revision: str = "") -> Path:
    """Returns the model's folder in the hub's cache. The folder is named after the revision."""
    if revision and (cached := _cached(name, revision)):
        return cached
    try:
        path = huggingface_hub.hf_hub_download(name, "config.json", revision=revision or None)
        config.parse(read_json(Path(path)), name)  # Refuse a model before downloading gigabytes.
        revision = Path(path).parent.name
        if cached := _cached(name, revision):
            return cached
        console.say(f"Fetching {name} from the Hugging Face hub, for this and later runs.")
        patterns = [*TEXT_FILES, *WEIGHT_FILES]
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns)
        )
    except errors.HFValidationError:
        raise UserError(f"--pretrained={name} is neither a folder nor a model name.") from None
    except errors.LocalEntryNotFoundError:
        raise UserError(
            f"{name} is not a folder or a cached model, and the hub cannot be reached.\n"
            f"On a machine with a network, run `hf download {name} --local-dir DIR`. "
            "Copy DIR here, and pass --pretrained=DIR."
        ) from None
    except errors.HfHubHTTPError as error:
        raise UserError(
            f"{name} is not a folder, and the hub refuses it: {str(error).splitlines()[0]}\n"
            "Check the name. For a gated model, accept its terms and run `hf auth login`."
        ) from None


def _cached(name: str, revision: str) -> Path | None:
    path = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    folder = Path(path).parent if isinstance(path, str) else None
    needed = ("tokenizer.json", "tokenizer_config.json")
    is_complete = folder and _has_weights(folder) and all((folder / n).exists() for n in needed)
    return folder if is_complete else None


def _has_weights(folder: Path) -> bool:
    """An interrupted download leaves only some of the shards."""
    paths = weight_paths(folder)
    shards = paths[0].stem.partition("-of-")[2] if paths else ""
    return len(paths) == (int(shards) if shards.isdigit() else 1)


def text_paths(folder: Path) -> list[Path]:
    return [folder / name for name in TEXT_FILES if (folder / name).exists()]


def weight_paths(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in WEIGHT_FILES)), [])


def read_json(path: Path, optional: bool = False) -> Json:
    if optional and not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise UserError(
            f"{path} is missing. Give --pretrained a model as transformers saves it."
        ) from None
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Get another copy.") from None
