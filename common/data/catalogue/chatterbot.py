"""The small talk, in many languages, that comes with the chatterbot-corpus package."""

import importlib.util
from pathlib import Path

import yaml

from common.base.errors import UserError


def conversations(language: str) -> list[tuple[str, ...]]:
    """Returns each conversation once, although some files have hundreds of duplicates."""
    package = importlib.util.find_spec("chatterbot_corpus")
    if package is None or package.origin is None:
        raise UserError("The built-in data needs chatterbot-corpus. Run `make install`.")
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # Reads every value as text.
    paths = sorted(Path(package.origin).parent.glob(f"data/{language}/*.yml"))
    found = (c for path in paths for c in yaml.load(path.read_bytes(), loader)["conversations"])
    return list(dict.fromkeys(tuple(map(str, turns)) for turns in found if isinstance(turns, list)))
