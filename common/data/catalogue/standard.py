"""The standard data sets: from the TFDS cache, else from raw files, else by download."""

import contextlib
import io
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock
import numpy as np
import tensorflow_datasets as tfds
from google.protobuf.json_format import ParseError
from tensorflow_datasets.core import DatasetBuilder

from common.base import console, disk, privacy
from common.base.backend import tf
from common.base.errors import UserError
from common.base.internals import local_cpu
from common.base.scheduler import batch_scheduler
from common.base.settings.data import DataSettings
from common.data.catalogue import builders  # noqa: F401 (Registers them with TFDS.)
from common.data.catalogue.download import Unavailable, download

RAW_DATA = "RECIPES_RAW_DATA"
STRING_TYPES = (np.str_, np.object_)  # How TFDS describes a feature of text.


@dataclass(frozen=True)
class Standard:
    title: str
    builder: str  # Its name in TFDS.
    folder: str  # Under $RECIPES_RAW_DATA.
    files: tuple[str, ...]
    url: str
    sha256: str

    @property
    def download_name(self) -> str:
        return self.url.rpartition("/")[2]


SHAKESPEARE = Standard(
    "Tiny Shakespeare",
    "tiny_shakespeare",
    "shakespeare",
    ("input.txt",),
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
)
CORNELL = Standard(
    "Cornell Movie-Dialogs",
    "cornell_movie_dialogs",
    "cornell",
    ("movie_lines.txt", "movie_conversations.txt"),
    "https://www.cs.cornell.edu/~cristian/data/cornell_movie_dialogs_corpus.zip",
    "3bde8a571f615201bc2d2453e22878090719638592f774720eddec739de8c900",
)
ADULT = Standard(
    "UCI Adult",
    "adult_census",
    "census",
    ("adult.data", "adult.test"),
    "https://archive.ics.uci.edu/static/public/2/adult.zip",
    "7537312dd56c2b98035880805ce99e68183a30ee468aa5329d6df0fbb3cc21bb",
)
ALL = (SHAKESPEARE, CORNELL, ADULT)


def prepared_or_none(
    standard: Standard, settings: DataSettings, fallback: str
) -> DatasetBuilder | None:
    """The prepared TFDS builder, or None after a notice that `fallback` will be used."""
    try:
        return prepared(standard, settings.data_dir, settings.download_if_missing)
    except Unavailable as error:
        scheduler = batch_scheduler(os.environ)
        if scheduler or not settings.may_fall_back:
            hint = "\nOr run `make fetch-data` on a node that has a network." if scheduler else ""
            raise UserError(how_to_supply(standard, error) + hint) from None
        console.notice(f"Training on {fallback}.", how_to_supply(standard, error))
        return None


def how_to_supply(standard: Standard, error: Unavailable) -> str:
    return (
        f"{standard.title} is not available: {error}.\nTo supply it, get {standard.url}, put "
        f"{' and '.join(standard.files)} in DIR/{standard.folder}/, and set {RAW_DATA}=DIR."
    )


def prepared(standard: Standard, data_dir: str = "", may_download: bool = True) -> DatasetBuilder:
    builder = _builder(standard.builder, data_dir)
    if builder.is_prepared():
        return builder
    with _writing(builder):
        raw = _raw_folder(standard)
        if raw is None:
            if not may_download:
                raise Unavailable("--nodownload_if_missing forbids a download")
            raw = Path(builder.data_dir_root, "downloads", standard.folder)
            download(standard.url, standard.sha256, raw / standard.download_name)
        builder = _builder(standard.builder, data_dir)  # Another job may have prepared it.
        try:
            _prepare(builder, raw)
        except tfds.download.download_manager.NonMatchingChecksumError:
            raise UserError(
                f"{raw} does not hold {standard.title}: the checksum differs. Get it from "
                f"{standard.url}, or train on your own text with --data={raw}."
            ) from None
    return builder


def by_name(name: str, settings: DataSettings) -> DatasetBuilder:
    """The prepared builder for --data=tfds:NAME."""
    try:
        if standard := next((s for s in ALL if s.builder == name), None):
            return prepared(standard, settings.data_dir, settings.download_if_missing)
        builder = _builder(name, settings.data_dir)
        if not builder.is_prepared():
            if not settings.download_if_missing:
                raise Unavailable("--nodownload_if_missing forbids a download")
            with _writing(builder):
                _prepare(builder, None)
    except UserError:
        raise
    except Exception as error:  # Each of TFDS's hundreds of builders fails in its own way.
        cause = (str(error).strip() or repr(error)).splitlines()[0][:300]
        raise UserError(
            f"Cannot load tfds:{name}: {cause}\nCheck the name in the TFDS catalogue, and the "
            "network; or point --data_dir at a cache that has it."
        ) from None
    return builder


def batches(builder: DatasetBuilder, split: str) -> list[dict[str, np.ndarray]]:
    """A split's examples, in a fixed order, as large batches of NumPy columns."""
    with tf.device(local_cpu()), _reporting_damage(builder.data_dir):
        files = builder.info.splits[split].filepaths
        if len(files) == 1 and any(builder.name == standard.builder for standard in ALL):
            return _parsed_in_bulk(str(files[0]), builder.info.features)
        config = tfds.ReadConfig(try_autocache=False)
        dataset = builder.as_dataset(split, batch_size=4096, read_config=config)
        return list(tfds.as_numpy(dataset))


def _parsed_in_bulk(path: str, features: tfds.features.FeaturesDict) -> list[dict[str, np.ndarray]]:
    """Parses scalars and lists in batches. TFDS parses each example alone, which takes seconds."""
    kinds = {}
    for name, feature in features.items():
        dtype = tf.string if feature.np_dtype in STRING_TYPES else tf.int64
        listed = tf.io.FixedLenSequenceFeature([], dtype, allow_missing=True)
        kinds[name] = listed if feature.shape else tf.io.FixedLenFeature([], dtype)
    records = tf.data.TFRecordDataset(path).batch(4096)
    parsed = (tf.io.parse_example(batch, kinds) for batch in records)
    return [{name: column.numpy() for name, column in batch.items()} for batch in parsed]


def _builder(name: str, data_dir: str) -> DatasetBuilder:
    data_dir = data_dir or os.environ.get("TFDS_DATA_DIR", "")
    root = os.path.expanduser(data_dir or "~/tensorflow_datasets")
    with _reporting_damage(os.path.join(root, name)):
        return tfds.builder(name, data_dir=os.path.expanduser(data_dir) or None)


@contextlib.contextmanager
def _reporting_damage(folder: str) -> Iterator[None]:
    try:
        yield
    except (tf.errors.DataLossError, tf.errors.NotFoundError, json.JSONDecodeError, ParseError):
        raise UserError(
            f"{folder}, in the TFDS cache, is damaged.\n"
            "Delete that folder. The next run will prepare the data again."
        ) from None


def _raw_folder(standard: Standard) -> Path | None:
    if not os.environ.get(RAW_DATA):
        return None
    folder = Path(os.environ[RAW_DATA], standard.folder).expanduser()
    archive = folder / standard.download_name
    if archive.exists() or all((folder / name).exists() for name in standard.files):
        return folder
    console.warn(f"{RAW_DATA} is set, but {folder} lacks {' or '.join(standard.files)}.")
    return None


@contextlib.contextmanager
def _writing(builder: DatasetBuilder) -> Iterator[None]:
    """Holds a lock, so that two jobs do not prepare the same data set at the same time."""
    root = Path(builder.data_dir_root)
    fix = "That is the TFDS cache. Free some space there, or choose another with --data_dir."
    with disk.reporting_full(root, fix):
        root.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(root / f"{builder.name}.lock"):
            yield


def _prepare(builder: DatasetBuilder, raw: Path | None) -> None:
    console.say(f"Preparing {builder.name} in {builder.data_dir_root}, for this and later runs.")
    tfds.disable_progress_bar()
    config = tfds.download.DownloadConfig(manual_dir=raw, try_download_gcs=False)
    with (
        privacy.as_private_as([raw or ""], builder.data_dir_root),
        tf.device(local_cpu()),
        contextlib.redirect_stdout(io.StringIO()),  # TFDS prints its progress there.
    ):
        builder.download_and_prepare(download_config=config)
