"""A subword vocabulary that can encode any text. Unknown characters are encoded as bytes."""

import collections
import io
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sentencepiece

from common.base import console
from common.data.dialogues.packed import Packed
from common.data.files.progress import Progress

PAD, START, END, _UNUSED = 0, 1, 2, 3
_RESERVED = 4 + 256 + 1  # The special ids, the bytes, and the marker that begins a word.
SMALLEST = 300  # The smallest vocabulary size.
_SAMPLE = 400_000  # The number of texts to learn from. More would hardly change the result.
_CHUNK = 100_000  # Texts to encode at a time.


class Subwords:
    def __init__(self, stored: bytes):
        """`stored` comes from `learn`, and is a SentencePiece model."""
        self.stored = stored
        self._model = sentencepiece.SentencePieceProcessor(model_proto=stored)
        self.pieces: list[str] = self._model.id_to_piece(list(range(len(self._model))))
        spelled = [self._model.decode([id_]) for id_ in range(len(self))]
        # Ids that must not appear in a reply, and ids that decode to nothing or to white space.
        self.unspeakable = np.array([not text.isprintable() for text in spelled])
        self.unspeakable[[PAD, START, _UNUSED]] = True
        self.blank = np.array([not text.strip() for text in spelled])
        # Ids that continue a word. The others begin a word or are punctuation.
        self.mid_word = np.array([piece[0].islower() for piece in self.pieces])

    @staticmethod
    def learn(texts: Sequence[str], size: int) -> bytes:
        """Learns at most `size` subwords by byte-pair encoding. Case and punctuation are kept."""
        texts, stored = texts[:: len(texts) // _SAMPLE + 1], io.BytesIO()
        if len(texts) > _CHUNK:  # SentencePiece takes seconds, and shows no progress.
            console.say(f"Learning the subwords from {len(texts):,} texts.")
        # SentencePiece fails if the characters alone overflow the vocabulary, as Chinese would.
        if len(set(whole := "".join(texts))) > size - _RESERVED:
            ranked = collections.Counter(whole).most_common()
            rare = {ord(character): " " for character, _ in ranked[size - _RESERVED :]}
            texts = [text.translate(rare) for text in texts]
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=stored,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=True,
            character_coverage=0.9995,
            normalization_rule_name="identity",
            max_sentence_length=1 << 16,
            pad_id=PAD,
            bos_id=START,
            eos_id=END,
            unk_id=_UNUSED,
            num_threads=1,
            minloglevel=2,
        )
        return stored.getvalue()

    @staticmethod
    def keep(stored: bytes, texts: Sequence[str]) -> bytes:
        """Returns `stored` unchanged, and reports the characters of `texts` that it lacks."""
        known = {" ", *"".join(piece for piece in Subwords(stored).pieces if len(piece) == 1)}
        if new := "".join(sorted(set().union(*texts) - known)):
            counted = console.count(len(new), "character")
            console.say(f"The vocabulary lacks {counted}, which it encodes as bytes: {new[:200]!r}")
        return stored

    def __len__(self) -> int:
        return len(self.pieces)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._model.encode(list(texts))

    def packed(self, texts: Sequence[str]) -> Packed:
        """Like `encode`, for millions of texts. Each distinct word is encoded only once."""
        ids, lengths, progress = [], [], Progress("Encoding the text", len(texts))
        for start in range(0, len(texts), _CHUNK):
            progress.update(start)
            chunk = texts[start : start + _CHUNK]
            column = pa.array(chunk, pa.large_string())
            if pc.any(pc.match_substring(column, "\u2581")).as_py():  # SentencePiece's own space.
                words = pa.LargeListArray.from_arrays(np.arange(len(chunk) + 1), column)
            else:
                words = pc.split_pattern(column, " ")
            distinct = words.flatten().dictionary_encode()
            spelled = Packed.of(self.encode(distinct.dictionary.to_pylist()))
            by_word = spelled[distinct.indices.to_numpy()]
            ids.append(by_word.flat())
            lengths.append(np.add.reduceat(by_word.lengths, words.offsets.to_numpy()[:-1]))
        return Packed.end_to_end(np.concatenate(ids), np.concatenate(lengths))

    def decode(self, ids: np.ndarray | Sequence[int]) -> str:
        return " ".join(self._model.decode(list(map(int, ids))).split())
