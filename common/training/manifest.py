"""A run's identity, which `run.json` records: its flags, its data, its split and its assets."""

import hashlib
import os
import uuid
from collections.abc import Callable, Sequence
from typing import TypeVar

from common.base import atomic, command, flags, locations, mirrored
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings
from common.base.settings.run import RunSettings
from common.data.splits import Splits, Used
from common.hardware.hosts import Hosts
from common.training import flag_sources, held_out, migrations
from common.training.folder import Record, RunFolder, unused_name

T = TypeVar("T")
_LIMITS = ("train_steps", "train_epochs", "patience")  # They do not affect the data.


class StandardDataArrived(Exception):
    """The run was trained on built-in data, because the standard data set was missing then."""


class Manifest:
    """Nothing is saved before `write`, so an error before then cannot damage an existing run."""

    def __init__(
        self,
        settings: RunSettings,
        folder: RunFolder,
        hosts: Hosts,
        data: Splits[T],
        inherited: Sequence[Used],
    ):
        self._folder, self._hosts = folder, hosts
        self.is_new = settings.clean or not folder.is_trained()
        self._new_assets: dict[str, bytes] = {}
        self._examples = held_out.packed([data.used, *inherited]) if data.used else b""
        source = data_flag(data, settings.data)
        self._record = record = Record(
            folder.recipe,
            _saved_flags(settings) | {"data": source},
            _name(data, settings.data),
            data.fingerprint,
            id=uuid.uuid4().hex,
            split=data.identity(),
            paths=flag_sources.path_flags(settings),
            program=[] if command.is_call() else list(map(mirrored.original, command.program())),
            fallback=source == "builtin" and not settings.data,
        )
        self._flags_before = {} if self.is_new else folder.saved_settings()
        if not self.is_new:
            before = folder.read_record()
            if before.fallback and before.settings["data"] == "builtin" and not source:
                raise StandardDataArrived
            require_same_data(folder, data, settings)
            record.assets, record.checksums = before.assets, before.checksums
            record.precision, record.emulated = before.precision, before.emulated
            record.automatic, record.id = before.automatic, before.id or record.id
            changed = (n for n in _LIMITS if record.settings[n] != before.settings.get(n))
            if any(name == "patience" or record.settings[name] for name in changed):
                record.automatic.pop("patience", None)  # The user has set the limits.
        if len(set(hosts.from_all(data.fingerprint.encode()))) > 1:
            raise UserError("The hosts differ in their data. Give them all the same --data.")

    def resolve(self, asked: RunSettings, resolved: RunSettings) -> None:
        before = _saved_flags(asked)
        for name, value in _saved_flags(resolved).items():
            if value != before[name]:
                self._record.settings[name], self._record.automatic[name] = value, before[name]

    def changed_flags(self) -> set[str]:
        """The flags that this command changes in a stored run."""
        now, asked = self._record.settings, self._record.settings | self._record.automatic
        before = self._flags_before.items()
        return {name for name, v in before if name in now and v not in (now[name], asked[name])}

    def note_precision(self, precision: str, emulated: bool) -> None:
        self._record.precision, self._record.emulated = precision, emulated

    def add_asset(self, name: str, make: Callable[[], bytes]) -> bytes:
        """The chief host makes the asset, and sends it to the other hosts."""
        if name not in self._new_assets:
            made = make() if self._hosts.is_chief else b""
            self._new_assets[name] = self._hosts.from_chief(made)
        return self._new_assets[name]

    def new_asset(self, name: str) -> bytes | None:
        return self._new_assets.get(name)

    def write(self, flags_too: bool = True) -> None:
        """Without `flags_too`, run.json keeps the flags that the run was trained with."""
        if self.is_new:
            self._folder.clear()
            self._record.assets = list(self._new_assets)
            self._record.checksums = {n: _checksum(made) for n, made in self._new_assets.items()}
        if flags_too:
            self._folder.write_record(self._record)
        if self._examples:
            atomic.write(self._folder.examples, self._examples)
        while self._new_assets:
            name, content = self._new_assets.popitem()
            atomic.write(self._folder.asset_path(name), content)
        self.is_new, self._examples = False, b""


def _saved_flags(settings: RunSettings) -> dict[str, flags.Value]:
    specs, local = flags.specs(type(settings)), flags.specs(DeviceSettings)
    saved = {n: getattr(settings, n) for n, spec in specs.items() if spec.saved and n not in local}
    saved["eval_data"] = locations.absolute(settings.eval_data)
    saved["data_dir"] = settings.data_dir and os.path.abspath(os.path.expanduser(settings.data_dir))
    return saved


def data_flag(data: Splits[T], given: str) -> str:
    """The value of --data that finds this data again, from any folder."""
    return locations.absolute(given) if data.flag is None else data.flag


def _name(data: Splits[T], given: str) -> str:
    return data.name or data_flag(data, given) or "the recipe's own data"


def require_same_data(folder: RunFolder, data: Splits[T], settings: RunSettings) -> None:
    record, name = folder.read_record(), _name(data, settings.data)
    new_run = (
        f"or choose another --model_dir. There, --init_from={folder.path} starts from this run's "
        "weights."
    )
    if record.fingerprint != data.fingerprint:
        if not record.id and folder.recipe in migrations.READER_CHANGES:
            raise _read_differently(folder, name, settings)
        now = "that data has changed" if record.data == name else f"this is {name}"
        flag = f"--data={record.settings['data']}" if record.settings["data"] else "that data"
        raise UserError(
            f"{folder.path} was trained on {record.data}, but {now}.\n"
            f"To resume, use {flag} with its original contents, {new_run}"
        )
    if not held_out.has_same_split(folder, data, bool(settings.eval_data)):
        saved = folder.saved_settings()
        given = _saved_flags(settings) | {"data": saved["data"]}
        differing = [name for name, value in saved.items() if given.get(name, value) != value]
        changed = [f"--{name}" for name in differing if name not in _LIMITS]
        cause = f": it changes {', '.join(changed)}" if changed else ", or its files have changed"
        raise UserError(
            f"This command would read or split the data differently from the run in {folder.path}"
            f"{cause}.\nTo score another file, use --mode=eval --eval_data=FILE. To resume, give "
            f"the flags that the run began with, {new_run}"
        )


def _read_differently(folder: RunFolder, name: str, settings: RunSettings) -> UserError:
    reading = ("data", "eval_data", "encoding", "dialogue_format")
    given = {n: value for n in reading if (value := getattr(settings, n)) not in ("", "auto")}
    new = unused_name(folder.path)
    new_run = command.to_resume(**given, model_dir=new, init_from=str(folder.path))
    return UserError(
        f"{folder.path} cannot be resumed, because {name} does not give the examples that it was "
        f"trained on.\nIf the data has not changed, this is the cause: "
        f"{migrations.READER_CHANGES[folder.recipe]}\n"
        f"The run's other modes still work. To train a new run from its weights, use:\n  {new_run}"
    )


def read_asset(
    folder: RunFolder,
    name: str,
    parse: Callable[[bytes], T],
    remake: Callable[[], bytes] | None = None,
) -> T:
    """A damaged asset is made again, if that gives the same bytes that the run had."""
    path, checksum = folder.asset_path(name), folder.any_record().checksums.get(name)
    content = path.read_bytes() if path.is_file() else None
    if checksum and (content is None or _checksum(content) != checksum):
        content = remake() if remake else None
        if content is None or _checksum(content) != checksum:
            raise _damaged(folder, name, can_rebuild=not remake)
        atomic.write(path, content)
    if content is None or not (content or checksum):
        raise _damaged(folder, name, can_rebuild=False)
    try:
        return parse(content)
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError):
        if checksum:  # The file is intact, so the fault is in the code.
            raise
        raise _damaged(folder, name, can_rebuild=False) from None


def _damaged(folder: RunFolder, name: str, can_rebuild: bool) -> UserError:
    path = folder.asset_path(name)
    other_way = (
        "run its training command again, which rebuilds it from the data"
        if can_rebuild and not folder.any_record().settings.get("init_from")
        else "train a new run in another --model_dir"
    )
    return UserError(
        f"{path} is {'damaged' if path.exists() else 'missing'}.\n"
        f"Restore it from a copy of the run folder, or {other_way}."
    )


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
