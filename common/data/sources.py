"""What a tf.data pipeline reads, as parts of a fingerprint: its arrays, and its files' contents."""

import functools
import hashlib
import os
from collections.abc import Sequence

import numpy as np

from common.base import internals, locations
from common.base.backend import tf

# Files are read whole up to this many bytes in all. Beyond that, only their sizes and evenly spaced
# samples are hashed, so that terabytes of shards do not delay every start.
MAX_BYTES, SAMPLES, MIN_SAMPLE = 2**30, 16, 4096


def of_pipeline(dataset: tf.data.Dataset) -> list[str | np.ndarray]:
    parts: list[str | np.ndarray] = []
    for tensor in internals.dataset_tensors(dataset):
        if tensor.dtype == tf.string:
            strings = [os.fsdecode(each) for each in np.ravel(np.asarray(tensor.numpy(), object))]
            parts += of_files(strings) if strings and _is_file(strings[0]) else map(ascii, strings)
        elif tensor.dtype.is_numpy_compatible:
            parts.append(np.atleast_1d(tensor.numpy()))
    return parts + [
        part for each in internals.dataset_inputs(dataset) for part in of_pipeline(each)
    ]


def of_pattern(pattern: str) -> list[str]:
    return of_files([path for path in locations.local_paths(pattern) if os.path.isfile(path)])


def of_files(paths: Sequence[str]) -> list[str]:
    """Identifies a file by its contents, so that it can be moved, and anything else by its name."""
    found = {path: _size_and_time(path) for path in paths if _is_file(path)}
    fits = sum(size for size, _ in found.values()) <= MAX_BYTES
    limit = MAX_BYTES if fits else max(MAX_BYTES // len(found), MIN_SAMPLE)
    hashes = {path: _hash(path, size, time, limit) for path, (size, time) in found.items()}
    return [hashes.get(path) or ascii(os.path.basename(path)) for path in paths]


def _size_and_time(path: str) -> tuple[int, int]:
    """TensorFlow rounds a local file's time to seconds, which could hide a change."""
    status = tf.io.gfile.stat(path)
    return status.length, status.mtime_nsec if locations.is_url(path) else os.stat(path).st_mtime_ns


def _is_file(path: str) -> bool:
    try:
        return os.path.isfile(path) or (locations.is_url(path) and tf.io.gfile.exists(path))
    except tf.errors.OpError:
        return False


@functools.lru_cache(maxsize=2**16)
def _hash(path: str, size: int, _modified: int, limit: int) -> str:
    count = 1 if size <= limit else min(SAMPLES, limit // MIN_SAMPLE)
    length, digest = min(size, limit) // count, hashlib.sha256(str(size).encode())
    with tf.io.gfile.GFile(path, "rb") as file:
        for start in np.linspace(0, size - length, count, dtype=np.int64):
            file.seek(int(start))
            for done in range(0, length, 2**24):
                digest.update(file.read(min(2**24, length - done)))
    return digest.hexdigest()
