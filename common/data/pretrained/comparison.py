"""Whether tuning helped: the tuned model's scores and general answers, beside the base model's."""

from collections.abc import Collection
from typing import NamedTuple

from common.base import console
from common.data.pretrained import forgetting

_TOLERATED_LOSS = 0.25  # A model may lose this fraction of its correct answers without a warning.


class Examination(NamedTuple):
    validation: dict[str, float]
    test: dict[str, float]
    held_out: Collection[str]  # Which of those two splits were not trained on.
    replies: dict[str, str]  # The reply to each of `forgetting.QUESTIONS`.

    @property
    def answered(self) -> list[str]:
        return [each for each, reply in self.replies.items() if forgetting.is_correct(each, reply)]

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        """The scores of each split, under its key in results.json."""
        splits = {"validation": self.validation, "test": self.test}
        return {k if k in self.held_out else "training_examples": v for k, v in splits.items()}

    def compare_with_base(self, base: "Examination") -> tuple[dict[str, object], str]:
        """Returns the entries for results.json and a summary. Warns if the model has forgotten."""
        before, after, total = len(base.answered), len(self.answered), len(self.replies)
        lost = {each: self.replies[each] for each in base.answered if each not in self.answered}
        if before - after > max(_TOLERATED_LOSS * before, 1):
            question, reply = next(iter(lost.items()))
            console.warn(
                f"tuning made the model forget. It answers {after} of {total} general questions, "
                f'and the base model answers {before}. To "{question}" it now says "{reply}".\n'
                "To keep more, train again with a higher --replay or fewer --train_steps."
            )
        rows = [
            (f"{k.replace('_', ' ')} loss", f"{base.scores[k]['loss']:.4f}", f"{v['loss']:.4f}")
            for k, v in self.scores.items()
        ]
        rows.append(("general questions", f"{before} of {total}", f"{after} of {total}"))
        table = [f"  {a:24}{b:>15}{c:>15}" for a, b, c in [("", "base", "tuned"), *rows]]
        counts = {"questions": total, "base_correct": before, "tuned_correct": after}
        return {"base": base.scores, "forgetting": counts | {"lost": lost}}, "\n".join(table)
