"""Data augmentation for a small FAQ: rough rewordings of its questions.

A model that sees only one wording of each question learns to answer by the first words. The
rewordings keep only the topic, so the model learns to answer by topic. They need not be good
sentences.
"""

import collections
import functools
import itertools
import string
from collections.abc import Sequence

import numpy as np

from common.data.dialogues.chats import Chat
from common.data.pretrained.base_model import Pretrained

_NEIGHBOURS = 12
_LONGEST = 40  # A prompt with more words than this is never reworded.
_FILLERS = 1000  # Filler words are drawn from the most common ones, which a tokenizer lists first.


class Thesaurus:
    """Words that lie close together in the base model's embedding."""

    def __init__(self, base: Pretrained):
        ids = base.chat_format.words()
        self.words = list(ids)
        self._rows = {word: row for row, word in enumerate(ids)}
        vectors = base.weights["embedding"][list(ids.values())]
        if ids:  # The mean and top components encode word frequency (Mu and Viswanath, 2018).
            vectors -= vectors.mean(axis=0)
            strongest = np.linalg.eigh(vectors.T @ vectors)[1][:, -3:]
            vectors -= vectors @ strongest @ strongest.T
        self._vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
        self.near = functools.cache(self._near)

    def _near(self, word: str) -> list[str]:
        if word not in self._rows:
            return []
        similarity = self._vectors @ self._vectors[self._rows[word]]
        return [self.words[row] for row in np.argsort(-similarity, kind="stable")[:_NEIGHBOURS]]


class Rewording:
    """Rewords a `share` of the prompts that it is given."""

    def __init__(self, chats: Sequence[Chat], base: Pretrained, share: float):
        self._chats, self._base, self._share = chats, base, share

    @functools.cached_property
    def _thesaurus(self) -> Thesaurus:
        return Thesaurus(self._base)

    @functools.cached_property
    def _topics(self) -> set[str]:
        """The words that occur in few pairs, and therefore tell the pairs apart."""
        pairs = [pair for chat in self._chats for pair in chat.exchanges]
        counts = collections.Counter(w for pair in pairs for w in _lower(_words(" ".join(pair))))
        return {word for word, count in counts.items() if count <= max(2, len(pairs) / 10)}

    def __call__(self, chat: Chat, random: np.random.Generator) -> Chat:
        exchanges = []
        for prompt, reply in chat.exchanges:
            is_chosen = random.random() < self._share and _is_question(prompt)
            exchanges.append(
                (self._reworded(prompt, reply, random) if is_chosen else prompt, reply)
            )
        return Chat(chat.system, exchanges)

    def _reworded(self, prompt: str, reply: str, random: np.random.Generator) -> str:
        foreign = self._topics - _lower(_words(f"{prompt} {reply}"))

        def one_of(words: Sequence[str]) -> list[str]:
            """Draws at most one word, but never a topic word of another pair."""
            fit = [word for word in words if word.lower() not in foreign]
            return [fit[random.integers(len(fit))]] if fit else []

        def maybe_replace(word: str) -> str:
            others = one_of(self._thesaurus.near(word.lower())) if random.random() < 0.35 else []
            return others[0] if others else word

        kept = [w for w in _words(prompt) if random.random() < (0.85 if self._is_topic(w) else 0.5)]
        if not any(map(self._is_topic, kept)):
            kept = _words(prompt)
        if random.random() < 0.3:
            random.shuffle(kept)
        added = one_of([word for word in _words(reply.lower()) if word in self._topics])
        words = [maybe_replace(word) for word in kept]
        added = [maybe_replace(word) for word in added if random.random() < 0.7]
        for _ in range(random.poisson(1.5)):
            added += one_of(self._thesaurus.words[: int(_FILLERS ** random.uniform(0.4, 1))])
        for word in added:
            words.insert(random.integers(len(words) + 1), word)
        if random.random() < 0.7:  # Start with the opening words of another question.
            other, _ = self._chats[int(random.integers(len(self._chats)))].exchanges[0]
            words[:0] = itertools.takewhile(lambda w: not self._is_topic(w), _words(other)[:4])
        text = " ".join(words) + str(random.choice(["?", "?", ".", ""]))
        return text[:1].upper() + text[1:] if random.random() < 0.85 else text.lower()

    def _is_topic(self, word: str) -> bool:
        return word.lower() in self._topics


def _is_question(prompt: str) -> bool:
    """A long prompt, or one of several lines, holds text or code that the reply depends on."""
    return "\n" not in prompt.strip() and len(prompt.split()) <= _LONGEST


def _words(text: str) -> list[str]:
    return [word.strip(string.punctuation) or word for word in text.split()]


def _lower(words: Sequence[str]) -> set[str]:
    return {word.lower() for word in words}
