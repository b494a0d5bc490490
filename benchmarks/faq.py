"""How often a chatbot that learned the sample FAQ gives the right answer, word for word.

python -m benchmarks.faq RUN_FOLDER [validation]

The questions are put as they were learned, and in other words, which are model-written. Choose
settings by the validation wordings alone.
"""

import csv
import json
import random
import sys
from pathlib import Path

from common import Recipe, Run, devices
from common.data import Message, read_pairs
from recipes import finetune

SAMPLES = Path("data/samples")


def questions(split: str) -> dict[str, list[tuple[str, str]]]:
    answers = dict(read_pairs(SAMPLES / "faq.csv"))
    with open(SAMPLES / "faq_rewordings.csv", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == split]
    reworded = [(row["rewording"], answers[row["question"]]) for row in rows]
    random.Random(0).shuffle(reworded)
    return {"as learned": list(answers.items()), "reworded": reworded}


def count(settings: finetune.Settings, hardware: devices.Hardware, run: Run) -> None:
    bot = finetune.load_bot(settings, hardware, run)
    for name, pairs in questions(sys.argv[2] if sys.argv[2:] else "test").items():
        turns: list[Message] = []
        right = {"of": len(pairs), "each alone": 0, "in one chat": 0}
        for how, earlier in (("each alone", None), ("in one chat", turns)):
            for question, answer in pairs:
                reply = "".join(bot.answer([] if earlier is None else earlier, question))
                right[how] += reply == answer
                if reply != answer:
                    print(f"{how}: {question} -> {reply}", file=sys.stderr)
        print(name, json.dumps(right), flush=True)


if __name__ == "__main__":
    counting = Recipe(finetune.Settings, {"count": count}, name="finetune")
    counting.run(mode="count", model_dir=sys.argv[1], max_tokens=40)
