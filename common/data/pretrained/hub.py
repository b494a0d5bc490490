"""Finds a model's files in a folder, or downloads them from the Hugging Face hub."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors

from common.base import console, disk
from common.base.errors import UserError

Json = Mapping[str, Any]

WEIGHT_FILES = ("model.safetensors", "model-*-of-*.safetensors")
UNREAD_FILES = ("tokenizer.model",)  # Only other programs read these, so an export copies them.
_FULL = "Free some space there, or set HF_HOME to a folder on another disk."


def fetch(name: str, files: Sequence[str], revision: str, check: Callable[[Json], object]) -> Path:
    """Returns the folder `name`, or else that model's folder in the hub's cache.

    A folder in the cache is named after its revision. An empty `revision` means the latest one.
    `files` are the names or patterns to download. `check` is given config.json, so that it can
    refuse a model before a large download.
    """
    if name and os.path.isdir(os.path.expanduser(name)):
        folder = Path(os.path.abspath(os.path.expanduser(name)))
        check(read_json(folder / "config.json"))
        return folder
    with _explaining_errors(name), disk.reporting_full(constants.HF_HUB_CACHE, _FULL):
        config = huggingface_hub.hf_hub_download(name, "config.json", revision=revision or None)
        folder = Path(config).parent
        check(read_json(Path(config)))
        wanted = [*files, *UNREAD_FILES]
        download = partial(
            huggingface_hub.snapshot_download, name, revision=folder.name, allow_patterns=wanted
        )
        is_usable = _has_all_weights(folder) and (folder / "tokenizer.json").exists()
        with contextlib.suppress(errors.LocalEntryNotFoundError):  # Some files are not cached.
            if is_usable:
                return Path(download(local_files_only=True))
        console.say(f"Fetching {name} from the Hugging Face hub, for this and later runs.")
        try:
            download()
        except errors.LocalEntryNotFoundError:
            if not is_usable:
                raise
    return folder


@contextlib.contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    by_hand = (
        f"You can also run `hf download {name} --local-dir DIR` on another machine, copy DIR "
        "here, and pass --pretrained=DIR."
    )
    try:
        yield
    except errors.HFValidationError:
        raise UserError(f"--pretrained={name} is neither a folder nor a model name.") from None
    except errors.LocalEntryNotFoundError as error:  # This stands for any failed request.
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            raise _refusal(name, error.__cause__) from None
        raise UserError(
            f"{name} is not a folder or a cached model, and the hub cannot be reached "
            f"({_first_line(error.__cause__ or error)}).\nCheck the network. {by_hand}"
        ) from None
    except errors.HfHubHTTPError as error:
        raise _refusal(name, error) from None
    except (errors.HTTPError, errors.XetDownloadError, OSError) as error:
        if getattr(error, "errno", None):  # A denied folder is not the hub's fault.
            raise
        raise UserError(
            f"The download of {name} failed ({_first_line(error)}).\n"
            f"Run the command again to retry. {by_hand}"
        ) from None


def _refusal(name: str, error: errors.HfHubHTTPError) -> UserError:
    response = error.response
    if response.status_code == 429:
        advice = "Wait a few minutes and try again. `hf auth login` raises the limit."
    elif response.status_code >= 500:
        advice = "Try again later."
    else:
        advice = (
            "Check the name. For a gated or private model, get access on its page and run "
            "`hf auth login`."
        )
    detail = f": {_first_line(error.server_message)}" if error.server_message else ""
    return UserError(
        f"{name} is not a folder, and the hub answers {response.status_code} "
        f"{response.reason_phrase}{detail}.\n{advice}"
    )


def _first_line(error: object) -> str:
    return console.printable(str(error).strip().partition("\n")[0].rstrip(".")) or repr(error)


def _has_all_weights(folder: Path) -> bool:
    """An interrupted download leaves only some of the shards."""
    paths = weight_paths(folder)
    shards = paths[0].stem.partition("-of-")[2] if paths else ""
    return len(paths) == (int(shards) if shards.isdigit() else 1)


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
