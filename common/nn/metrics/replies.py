"""How varied a chatbot's replies are, and how close they are to the reference replies."""

import collections
from collections.abc import Sequence

from sacrebleu.metrics import BLEU, CHRF


def reply_metrics(replies: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    counts = collections.Counter(replies)
    return {
        "distinct_1": _distinct(replies, 1),
        "distinct_2": _distinct(replies, 2),
        "distinct_replies": len(counts) / len(replies),
        "commonest_reply_share": max(counts.values()) / len(replies),
        "bleu": BLEU(force=True).corpus_score(replies, [references]).score,
        "chrf": CHRF().corpus_score(replies, [references]).score,
    }


def _distinct(replies: Sequence[str], n: int) -> float:
    """Distinct-n (Li et al., 2016): the fraction of word n-grams that are distinct."""
    sentences = [reply.lower().split() for reply in replies]
    ngrams = [tuple(words[i : i + n]) for words in sentences for i in range(len(words) - n + 1)]
    return len(set(ngrams)) / max(len(ngrams), 1)
