"""Reads Parquet in batches, after measuring what the file expands to."""

from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from common.base.errors import UserError
from common.data.files.archives import File
from common.data.files.limits import Expansion

_BATCH_BYTES = 64 << 20
_DECODED = "when its values are decoded"


def batches(file: File, rows: int = 65_536, value_bytes: int = 8) -> Iterator[pa.RecordBatch]:
    """Yields at most `rows` rows at a time. A value takes `value_bytes`, besides its text."""
    with file.open() as stream:
        try:
            expansion, parquet = file.expansion(), pq.ParquetFile(stream)
            _measure(stream, parquet.metadata, expansion, value_bytes)
            total, done = parquet.metadata.num_rows, 0
            rows = min(rows, _BATCH_BYTES * total // max(expansion.total, 1) + 1)
            for batch in parquet.iter_batches(rows):
                yield batch
                done += len(batch)
                file.on_read(file.size * done // max(total, 1))
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{file.path} is damaged ({error}). Get another copy.") from None


def _measure(
    stream: IO[bytes], metadata: pq.FileMetaData, expansion: Expansion, value_bytes: int
) -> None:
    """The metadata counts a repeated text once, so columns of text must be read to measure them."""
    texts = [i for i, leaf in enumerate(metadata.schema) if leaf.physical_type == "BYTE_ARRAY"]
    as_dictionaries = pq.ParquetFile(stream, metadata=metadata, read_dictionary=texts)
    as_texts = pq.ParquetFile(stream, metadata=metadata)
    for group in range(metadata.num_row_groups):
        for i, leaf in enumerate(metadata.schema):
            chunk = metadata.row_group(group).column(i)
            stored = chunk.total_uncompressed_size
            expansion.add(max(stored, chunk.num_values * max(value_bytes, leaf.length)), _DECODED)
            if i not in texts:
                continue
            reader, rows = as_dictionaries, 1 << 20
            if any(name.startswith("DELTA") for name in chunk.encodings):  # It has no dictionary.
                reader, rows = as_texts, expansion.limit // max(stored, 1) // 4 + 1
            expansion.total -= stored  # The exact size replaces it.
            for batch in reader.iter_batches(rows, [group], [leaf.path]):
                expansion.add(sum(map(_text_bytes, batch.columns)), _DECODED)


def _text_bytes(array: pa.Array) -> int:
    if pa.types.is_dictionary(array.type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_text_bytes, array.flatten()))
    return _text_bytes(array.values) if pa.types.is_nested(array.type) else array.nbytes
