"""Columns of free text, as bags of words and of word pairs.

Arrow and TensorFlow split a text by the same regular expressions, so an export reads it exactly as
training did.
"""

import dataclasses
import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.base.backend import tf

MAX_TERMS = 50_000  # In one column.
MAX_TERM_WEIGHTS = 400_000  # Terms times outputs, in all columns of one member.
MAX_TERMS_PER_ROW = 384  # A longer text keeps its rarest terms.
SAMPLE_ROWS = 2000
PART_ROWS = 16_384
VOCABULARY_ROWS = 200_000

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# These rewrite a lower-case text as words with single spaces between them.
_SPLITTING = [
    (r"[\x{307}'\x{2019}]", ""),  # Only TensorFlow's lower case leaves a dot above a Turkish i.
    ("ς", "\u03c3"),  # Only TensorFlow's lower case has a final sigma.
    (rf"([{_UNSPACED}\p{{So}}])", r" \1 "),  # Each such character, and each emoji, is a word.
    (r"[^\pL\pN\pM\p{So}]+", " "),
]


@dataclasses.dataclass(frozen=True)
class Text:
    terms: list[str]  # Words and pairs of words, the most frequent first. The first has id 1.
    idf: list[float]  # The inverse document frequency of each.
    width: int  # The most terms that one row has.
    length_feature: str  # The name of the numeric input that holds the number of words.

    @functools.cached_property
    def _vocabulary(self) -> pa.Array:
        return pa.array(self.terms, pa.string())

    def encode(self, cells: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's distinct term ids, descending and padded with 0; and its number of words."""
        ids, counts = zip(*map(self._encode_part, _parts(cells)), strict=True)
        return np.concatenate(ids), np.concatenate(counts)

    def _encode_part(self, cells: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
        rows, terms, lengths = _terms(cells)
        ids = np.asarray(pc.index_in(terms, self._vocabulary).fill_null(-1)) + 1
        size = len(self.terms) + 1
        rows, ids = np.divmod(np.unique((rows * size + size - ids)[ids > 0]), size)
        places = np.arange(len(rows)) - np.searchsorted(rows, rows)
        encoded, fits = np.zeros((len(cells), self.width), np.int32), places < self.width
        encoded[rows[fits], places[fits]] = size - ids[fits]
        return encoded, lengths

    def encode_in_graph(
        self, cells: tf.Tensor, prefix: str, vocabulary: tf.lookup.StaticHashTable
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`encode`, for an exported model. `vocabulary` has each term behind `prefix`."""
        cells = tf.strings.lower(cells, "utf-8")
        for pattern, replacement in _SPLITTING:
            cells = tf.strings.regex_replace(cells, pattern, replacement)
        words = tf.strings.split(cells)
        terms = tf.strings.ngrams(words, (1, 2))
        ids = terms.with_values(vocabulary.lookup(prefix + terms.values)).to_tensor()
        ids = tf.sort(tf.pad(ids, [[0, 0], [0, self.width + 1]]), direction="DESCENDING")
        distinct = tf.where(ids[:, :-1] == ids[:, 1:], 0, ids[:, :-1])
        return tf.math.top_k(distinct, self.width).values, tf.cast(words.row_lengths(), tf.float32)


def _terms(cells: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array, np.ndarray]:
    """The row of each term, the terms, and the number of words in each row."""
    texts = pc.utf8_lower(cells.cast(pa.large_string()).combine_chunks())
    for pattern, replacement in _SPLITTING:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    split = pc.split_pattern(texts, " ")
    words, rows = pc.list_flatten(split), np.asarray(pc.list_parent_indices(split))
    is_word = np.asarray(pc.binary_length(words)) > 0
    words, rows = words.filter(is_word), rows[is_word]
    first = np.flatnonzero(rows[:-1] == rows[1:])
    space = pa.scalar(" ", pa.large_string())
    pairs = pc.binary_join_element_wise(words.take(first), words.take(first + 1), space)
    lengths = np.bincount(rows, minlength=len(cells)).astype(np.float32)
    return np.concatenate([rows, rows[first]]), pa.concat_arrays([words, pairs]), lengths


def lengths(cells: pa.ChunkedArray) -> np.ndarray:
    return np.concatenate([_terms(part)[2] for part in _parts(cells)])


def _parts(cells: pa.ChunkedArray) -> list[pa.ChunkedArray]:
    """Slices the cells, because a text takes many times its own memory once it is split."""
    return [cells.slice(start, PART_ROWS) for start in range(0, len(cells), PART_ROWS)]


def _sample(cells: pa.ChunkedArray, size: int) -> pa.ChunkedArray:
    return cells.take(np.linspace(0, len(cells) - 1, min(len(cells), size), dtype=int))


def is_text(cells: pa.ChunkedArray) -> bool:
    """Whether these cells, which must not be missing, are too wordy and varied for categories."""
    sample = _sample(cells, SAMPLE_ROWS)
    if (distinct := pc.count_distinct(sample).as_py()) <= min(20, len(sample) / 2):
        return False
    spaced = pc.replace_substring_regex(sample, f"[{_UNSPACED}]{{1,2}}", " a ")
    counts = pc.count_substring_regex(pc.binary_join_element_wise(" ", spaced, ""), r"\s\pP*\pL")
    words = pc.mean(counts).as_py()
    return words >= 5 or (words >= 2.5 and distinct > len(sample) / 5)


def infer(cells: pa.ChunkedArray, length_feature: str, most_terms: int) -> Text:
    """Keeps the most frequent of the terms that are in two rows or more."""
    cells = _sample(cells, min(VOCABULARY_ROWS, len(cells) * 5 * 10**7 // max(cells.nbytes, 1) + 1))
    rows, terms, _ = _terms(cells)
    encoded = pc.dictionary_encode(terms)
    size = max(len(encoded.dictionary), 1)
    rows, ids = np.divmod(np.unique(rows * size + np.asarray(encoded.indices)), size)
    counts = np.bincount(ids, minlength=size)
    kept = np.argsort(-counts, kind="stable")[: min(most_terms, MAX_TERMS, (counts > 1).sum())]
    idf = np.log((1 + len(cells)) / (1 + counts[kept])) + 1
    per_row = np.bincount(rows[np.isin(ids, kept)], minlength=1)
    width = int(np.clip(2 * np.quantile(per_row, 0.99), 32, MAX_TERMS_PER_ROW))
    vocabulary = encoded.dictionary.take(kept).to_pylist()
    return Text(vocabulary, idf.round(3).tolist(), width, length_feature)
