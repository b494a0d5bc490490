"""Forgetting: a model tuned on a narrow set gives that set's replies to every prompt.

`Replay` counters it, by mixing general chats into training. `QUESTIONS` measure it. Both the chats
and the questions are model-written, and no question is among the chats.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from common.data.dialogues.chats import Chat

# Each question, with a regular expression that a correct answer contains.
QUESTIONS = {
    "List three fruits": "apples?|bananas?|oranges?|mango(es)?|grapes?|pears?|strawberr(y|ies)",
    "What is the capital of France?": "Paris",
    "What color is grass?": "green",
    "Which planet is known as the Red Planet?": "Mars",
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "How many days are there in a week?": "7|seven",
    "What is the opposite of hot?": "cold|cool",
    "Name an animal that barks.": "dogs?|seals?|fox(es)?",
    "What do bees make?": "honey",
    "Which language is spoken in Japan?": "Japanese",
}


def is_correct(question: str, reply: str) -> bool:
    return bool(re.search(rf"\b({QUESTIONS[question]})\b", reply, re.IGNORECASE))


class Replay:
    """Mixes general chats into an epoch, so that they make up the fraction `share` of its text."""

    def __init__(self, chats: Sequence[Chat], share: float):
        lines = Path(__file__).with_name("general_chats.tsv").read_text("utf-8").splitlines()
        pairs = [line.replace("\\n", "\n").partition("\t")[::2] for line in lines]
        taught = {prompt.lower() for chat in chats for prompt, _ in chat.exchanges}
        self._pairs = [pair for pair in pairs if pair[0].lower() not in taught]
        self._share = share

    def __call__(self, chats: list[Chat], random: np.random.Generator) -> list[Chat]:
        if not self._pairs:
            return chats
        own = sum(_length(pair) for chat in chats for pair in chat.exchanges)
        wanted = own * self._share / (1 - self._share) / np.mean([*map(_length, self._pairs)])
        count = int(wanted + random.random())  # Rounds up or down at random.
        chosen = np.resize(random.permutation(len(self._pairs)), count)
        before: list[list[Chat]] = [[] for _ in chats]
        for i, place in zip(chosen, random.integers(len(chats), size=count), strict=True):
            before[place].append(Chat(chats[place].system, [self._pairs[i]]))
        return [each for added, chat in zip(before, chats, strict=True) for each in (*added, chat)]


def _length(pair: tuple[str, str]) -> int:
    return len(pair[0]) + len(pair[1]) + 40  # A chat template adds about 10 tokens.
