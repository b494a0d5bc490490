"""What a run is of: its flags, its data and its assets, which `run.json` records."""

import hashlib
import os
from collections.abc import Callable
from typing import TypeVar

from common.base import atomic, flags
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings
from common.base.settings.run import RunSettings
from common.data.splits import Splits
from common.hardware.hosts import Hosts
from common.training.folder import Record, RunFolder

T = TypeVar("T")


class Manifest:
    """Nothing reaches the folder before `write`, so that no mistake until then costs an old run."""

    def __init__(self, settings: RunSettings, folder: RunFolder, hosts: Hosts, data: Splits[T]):
        self._folder, self._hosts = folder, hosts
        self.is_new = settings.clean or not folder.is_trained()
        self._new_assets: dict[str, bytes] = {}
        if not self.is_new:
            require_same_data(folder, data, settings.data)
        if len(set(hosts.from_all(data.fingerprint.encode()))) > 1:
            raise UserError("The hosts differ in their data. Give them all the same --data.")
        saved = _saved_flags(settings) | {"data": data_flag(data, settings.data)}
        self._record = Record(folder.recipe, saved, _name(data, settings.data), data.fingerprint)
        if not self.is_new:
            before = folder.read_record()
            self._record.assets, self._record.checksums = before.assets, before.checksums
            self._record.precision, self._record.emulated = before.precision, before.emulated

    def note_precision(self, precision: str, emulated: bool) -> None:
        self._record.precision, self._record.emulated = precision, emulated

    def add_asset(self, name: str, make: Callable[[], bytes]) -> bytes:
        """The chief makes it for all hosts."""
        if name not in self._new_assets:
            made = make() if self._hosts.is_chief else b""
            self._new_assets[name] = self._hosts.from_chief(made)
        return self._new_assets[name]

    def new_asset(self, name: str) -> bytes | None:
        return self._new_assets.get(name)

    def write(self) -> None:
        if self.is_new:
            self._folder.clear()
            self._record.assets = list(self._new_assets)
            self._record.checksums = {n: _checksum(made) for n, made in self._new_assets.items()}
        self._folder.write_record(self._record)
        while self._new_assets:
            name, content = self._new_assets.popitem()
            atomic.write(self._folder.asset_path(name), content)
        self.is_new = False


def _saved_flags(settings: RunSettings) -> dict[str, flags.Value]:
    specs, local = flags.specs(type(settings)), flags.specs(DeviceSettings)
    saved = {n: getattr(settings, n) for n, spec in specs.items() if spec.saved and n not in local}
    for name in ("eval_data", "data_dir"):
        saved[name] = saved[name] and os.path.abspath(os.path.expanduser(saved[name]))
    return saved


def data_flag(data: Splits[T], given: str) -> str:
    """The value of --data that finds this data again, from any folder."""
    if data.flag is not None:
        return data.flag
    path = os.path.expanduser(given)
    return os.path.abspath(path) if os.path.exists(path) else given


def _name(data: Splits[T], given: str) -> str:
    return data.name or data_flag(data, given) or "the recipe's own data"


def require_same_data(folder: RunFolder, data: Splits[T], given: str) -> None:
    record, name = folder.read_record(), _name(data, given)
    if record.fingerprint != data.fingerprint:
        now = "that data has changed" if record.data == name else f"this is {name}"
        flag = f"--data={record.settings['data']}" if record.settings["data"] else "that data"
        raise UserError(
            f"{folder.path} was trained on {record.data}, but {now}.\n"
            f"Give it {flag} as it was, or choose another --model_dir. "
            f"There, --init_from={folder.path} starts from this run's weights."
        )


def read_asset(
    folder: RunFolder,
    name: str,
    parse: Callable[[bytes], T],
    remake: Callable[[], bytes] | None = None,
) -> T:
    """A damaged asset is made again, if that gives the very bytes that the run had."""
    path, checksum = folder.asset_path(name), folder.any_record().checksums.get(name)
    content = path.read_bytes() if path.is_file() else None
    if checksum and (content is None or _checksum(content) != checksum):
        content = remake() if remake else None
        if content is None or _checksum(content) != checksum:
            raise _damaged(folder, name, remakable=not remake)
        atomic.write(path, content)
    if content is None or not (content or checksum):
        raise _damaged(folder, name, remakable=False)
    try:
        return parse(content)
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError):
        if checksum:  # The file is sound, so the fault is in the code.
            raise
        raise _damaged(folder, name, remakable=False) from None


def _damaged(folder: RunFolder, name: str, remakable: bool) -> UserError:
    path = folder.asset_path(name)
    other_way = (
        "run its training command again, which makes it anew from the data"
        if remakable and not folder.any_record().settings.get("init_from")
        else "train a new run in another --model_dir"
    )
    return UserError(
        f"{path} is {'damaged' if path.exists() else 'missing'}.\n"
        f"Restore it from a copy of the run folder, or {other_way}."
    )


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
