"""Recognizes files that look like secrets, by name or by content.

This is the second line of defense: `selection` sends only files that the job has a reason to need.
The rules are narrow enough to pass training data, vocabularies and tokenizer files.
"""

import codecs
import os
import re

_FOLDERS = {".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".kaggle", ".secrets"}
_FOLDERS |= {".password-store"}
_NAMED_FOLDERS = {"secrets", "credentials"}  # A project may also lie below a folder of this name.
_WELL_KNOWN_NAME = re.compile(
    r"""
    \.env(?![._-](example|sample|template)$)([._-].*|rc)? | .*\.env
    | .*\.(pem|key|p8|p12|pfx|ppk|jks|keystore|keytab|kdbx|gpg|ovpn|tfstate|tfvars|secrets?)
    | id_(rsa|dsa|ecdsa|ed25519).*
    | [._]netrc | \.pypirc | \.npmrc | \.pgpass | \.htpasswd | \.boto | \.s3cfg | \.\w+_history
    | kaggle\.json | rclone\.conf | (client_secret|service[_-]?account).*\.json
    """,
    re.VERBOSE | re.IGNORECASE,
)

# Other names are judged by their last word, after these are dropped: passwords_2024_old.csv
# holds passwords, and password_reset_faq.csv does not.
_QUALIFIERS = re.compile(
    r"(\ (txt|json|ya?ml|toml|ini|cfg|conf|config|properties|xml|csv|tsv|xlsx|md|py|sh|file|path"
    r"|bak|backup|old|new|copy|local|dev|test|staging|prod|production))+$"
)
_ALWAYS_SECRET = re.compile(
    r"\b(credentials?|creds|passwords|passwd|kube ?config|(api|access|private|secret|root) ?keys?)$"
)
# These words also end the names of books and data sets, so they count only for a small file.
_OFTEN_SECRET = re.compile(
    r"\b(secrets?|password|(?<!answer )key|(?<!\bto )(?<!\b[be]os )(?<!\bpad )(?<!\bunk )token)$"
)
_SMALL = 16 * 1024

# Formats that only a secret has. They count in a file of any kind.
_BINARY_KEY = re.compile(
    rb"""
    \x30(\x82..|\x81.|[\x00-\x7f])\x02\x01(\x00[\x30\x02]|\x01\x04|\x03\x30)  # DER and PKCS 12
    | \xfe\xed\xfe\xed | \x03\xd9\xa2\x9a  # A Java key store, and a KeePass database
    """,
    re.VERBOSE | re.DOTALL,
)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----|PuTTY-User-Key-File-\d|AGE-SECRET-KEY-1\w{20}"
    r"|client-key-data[\"']?: *[\"']?\w"
)
_API_KEY = re.compile(
    r"""
    (?<![\w+/-])
    ( sk-(?=[\w-]*[A-Za-z0-9]{16})(?=[\w-]*\d)[\w-]{20,} | [sr]k_live_\w{16,}  # OpenAI, Stripe
    | hf_(?=\w*[A-Z\d])[A-Za-z0-9]{30,} | gh[pousr]_[A-Za-z0-9]{30,} | github_pat_\w{30,}
    | glpat-[\w-]{20,} | xox[abprs]-\d[\w-]{10,} | AIza[\w-]{35}  # GitLab, Slack, Google
    | A[KS]IA(?=[A-Z]{0,15}\d)[A-Z0-9]{16}(?<!EXAMPLE)  # AWS
    ) (?![\w+/])
    """,
    re.VERBOSE | re.ASCII,
)

# A secret that is assigned to a telling name. These count in code and in small settings files.
_HINT = re.compile(r"pass|secret|key|token|://")
_ASSIGNMENT = re.compile(
    r"""
    (?P<name> (?<![a-z])(password|passwd|secret|key|token) | (api|access|secret|auth)(key|token)
      | (?-i:Password|Secret|Key|Token) )
    ["']? \]? (:\ str)? [\ \t]* [:=] [\ \t]*
    ( (?P<quote>["']) (?P<quoted>[^\s"']{4,300}) (?P=quote) | (?P<bare>[^\s"']{4,300}) [\ \t]*$ )
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_PASSWORD_IN_URL = re.compile(r"\w://[^\s/:@]*:([^\s/@\"']{4,300})@[\w\[]")
_PASSWORD_IN_NETRC = re.compile(r"\bmachine \S+ login \S+ password (\S{4,300})$", re.MULTILINE)
_PLACEHOLDER = re.compile(
    r"[$%<{\[(*.].*|.*(your|xxx|example|\.\.\.).*|pass(word)?|none|null|true|false", re.I
)
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}")

_CODE = {".py", ".ipynb", ".js", ".ts", ".r", ".jl", ".lua", ".c", ".cc", ".cpp", ".h", ".cu"}
_TABLES = {".csv", ".tsv"}
_RECORDS = {".jsonl", ".ndjson"}
_BYTES_OF_CODE, _BYTES_OF_DATA = 4 * 1024 * 1024, 256 * 1024  # How much of a file is searched.


def looks_secret(path: str) -> bool:
    """Judges a file or a folder. A link is judged by its own name and by its target."""
    real = os.path.realpath(path)
    names = {os.path.basename(path), os.path.basename(real)}
    if _FOLDERS.intersection(f"{path}/{real}".split("/")):
        return True
    if os.path.isdir(real):
        return not names.isdisjoint(_NAMED_FOLDERS)
    is_small = _is_small_file(real)
    if is_small and os.path.basename(os.path.dirname(real)) in _NAMED_FOLDERS:
        return True
    return any(_has_secret_name(name, is_small) for name in names) or _has_secret(real, is_small)


def is_named_as_secret(flag: str, path: str) -> bool:
    """Whether a flag such as --database_credentials or --key_file says that this is a secret."""
    return _has_secret_name(flag.replace(".", "_"), _is_small_file(path))


def _is_small_file(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) <= _SMALL


def _has_secret_name(name: str, is_small: bool) -> bool:
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    stem = _QUALIFIERS.sub("", words)
    may_be_a_key_file = is_small and os.path.splitext(name)[1].lower() not in _CODE | _TABLES
    return bool(
        _WELL_KNOWN_NAME.fullmatch(name)
        or _ALWAYS_SECRET.search(stem)
        or (may_be_a_key_file and _OFTEN_SECRET.search(stem))
        or (is_small and stem.endswith("secrets"))
    )


def _has_secret(path: str, is_small: bool) -> bool:
    suffix = os.path.splitext(path)[1].lower()
    with open(path, "rb") as file:
        start = file.read(_BYTES_OF_CODE if suffix in _CODE else _BYTES_OF_DATA)
    is_utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if is_small and _BINARY_KEY.match(start):
        return True
    if b"\0" in start and not is_utf16:
        return False
    text = start.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
    if _PRIVATE_KEY.search(text) or any(
        "xxxx" not in m[0].lower() for m in _API_KEY.finditer(text)
    ):
        return True
    if suffix in _TABLES:
        return _is_table_of_logins(text)
    if suffix in _CODE:  # A notebook escapes the quotes in its code.
        return _assigns_a_secret(text.replace('\\"', '"'), is_code=True)
    is_settings = suffix == ".sh" or (is_small and suffix not in _RECORDS)
    return is_settings and _assigns_a_secret(text, is_code=False)


def _is_table_of_logins(text: str) -> bool:
    """An export from a browser, a password manager or a cloud console."""
    header = [
        re.sub(r"[^a-z]", "", c) for c in re.split(r"[,;\t]", text.partition("\n")[0].lower())
    ]
    has_secret = {"password", "loginpassword", "secretaccesskey"}.intersection(header)
    has_account = any(re.match(r"user|login(user|$)|e?mail|url|accesskey", c) for c in header)
    return bool(has_secret and has_account)


def _assigns_a_secret(text: str, is_code: bool) -> bool:
    text = "\n".join(line for line in text.splitlines() if _HINT.search(line.lower()))  # For speed.
    for match in _ASSIGNMENT.finditer(text):
        value = match["quoted"] or ("" if is_code else match["bare"])  # In code, that is a name.
        # A vocabulary maps the word "password" to a number.
        is_password = match["name"].lower().startswith("pass") and re.search(r"[^\d,.}]", value)
        if (is_password or _RANDOM.search(value)) and not _PLACEHOLDER.fullmatch(value):
            return True
    passwords = _PASSWORD_IN_URL.findall(text) + _PASSWORD_IN_NETRC.findall(text)
    return any(not _PLACEHOLDER.fullmatch(password) for password in passwords)
