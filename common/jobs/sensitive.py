"""Which files look like secrets. Another machine may have other users, and an administrator."""

import contextlib
import os
import re

_FOLDERS = {".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".kaggle", ".secrets"}
_NAMES = re.compile(
    r"""
    \.env(?!\.(example|sample|template)$)([.-].*)? | .*\.env | \.envrc
    | .*\.(pem|key|p8|p12|pfx|ppk|jks|keystore|kdbx|gpg|ovpn|tfstate|tfvars|secrets?|token)
    | id_(rsa|dsa|ecdsa|ed25519).*
    | [._]netrc | \.pypirc | \.npmrc | \.pgpass | \.htpasswd | \.boto | \.s3cfg | \.\w+_history
    | kaggle\.json | rclone\.conf | (client_secret|service[_-]?account).*\.json
    | ( (.*[._-])?(secrets?|credentials?|creds|passwords?|(api|access|private|secret)[_-]?keys?)
      | \.?((hf|api|auth|access|github|gh|wandb)[_-]?)?token
      )(\.(txt|json|ya?ml|toml|ini|cfg|conf|py))?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")
_TEXT = ("", ".txt", ".json", ".yaml", ".yml", ".toml", ".ini", ".conf", ".asc", ".bak", ".old")


def looks_secret(path: str) -> bool:
    if os.path.islink(path) and is_in_secret_folder(path):
        return True
    if os.path.isdir(path):
        return os.path.basename(path) in {*_FOLDERS, "secrets"}
    if any(_NAMES.fullmatch(os.path.basename(name)) for name in _spellings(path)):
        return True
    with contextlib.suppress(OSError):
        if os.path.splitext(path)[1].lower() in _TEXT and os.path.getsize(path) < 1 << 14:
            with open(path, "rb") as file:
                return bool(_PRIVATE_KEY.search(file.read()))
    return False


def is_in_secret_folder(path: str) -> bool:
    """Whether it is, or leads to, something in a folder such as ~/.ssh."""
    return any(_FOLDERS.intersection(name.split("/")) for name in _spellings(path))


def _spellings(path: str) -> list[str]:
    return [path, os.path.realpath(path)] if os.path.islink(path) else [path]
