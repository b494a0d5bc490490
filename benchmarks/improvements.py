"""What each improvement adds: a recipe's default run, without one improvement, and with none."""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import whole_runs
from common.base import errors, flags

# For each recipe, the flags of each variant.
VARIANTS = {
    "shakespeare": ["--ngram=1", "--lookback=0", "--nocopy_gate", "--output_scale=1"],
    "census": [
        "--members=1 --folds=0",
        "--nocalibration",
        "--nonumeric_embeddings",
        "--column_rate_scale=1 --cross_rate_scale=1",
        "--train_steps=2000 --dropout=0 --learning_rate=0.003 --embedding_dim=8",
    ],
    "chatbot": [
        "--noembedding_shortcut",
        "--nolayer_norm",
        "--notie_embeddings",
        "--prompt_dropout=0",
    ],
}
SHOWN = ("loss", "accuracy", "auc", "bits_per_byte", "distinct_replies", "commonest_reply_share")


@dataclass(frozen=True)
class Settings(flags.Flags):
    """The benchmark."""

    only: str = flags.flag("", "Some of shakespeare,census,chatbot.")
    flag: tuple[str, ...] = flags.flag((), "A flag for every run, as in --flag=--train_steps=500.")


def main() -> None:
    settings = Settings(**flags.parse(Settings, sys.argv, __doc__))
    whole_runs.fetch_data()
    report = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in whole_runs.chosen(settings.only, VARIANTS):
            for variant in ("", "--preset=plain", *VARIANTS[name]):
                run = whole_runs.train(name, Path(scratch, name), *variant.split(), *settings.flag)
                scores = {key: run["test"][key] for key in SHOWN if key in run["test"]}
                scores |= {"validation_loss": run["validation"]["loss"], "seconds": run["seconds"]}
                report[f"{name} {variant}".strip()] = scores
                cells = "  ".join(f"{key} {value:.4f}" for key, value in scores.items())
                print(f"{name} {variant or '(default)'}\n  {cells}", flush=True)
    whole_runs.save("improvements", report)


if __name__ == "__main__":
    with errors.reported():
        main()
