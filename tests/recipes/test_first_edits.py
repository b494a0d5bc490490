"""The edits that a learner makes first, applied to a copy of a recipe's source."""

import re
import sys

import pytest

import recipes
from common import tf
from common.data import Subwords
from tests.support import ROOT, TINY, results

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::UserWarning"),
    # Keras's own LSTM says this whenever it is given a mask.
    pytest.mark.filterwarnings("ignore:Layer 'lstm.* was passed an input with a mask"),
]

CELL = r"cell = settings\.cell .*"
ATTENTION = r"= LuongAttention\(\).*"
OPTIMIZER = r"AdamW\(.*"
CUSTOM_CELL = """
class TwoStateCell(keras.layers.Layer):
    def __init__(self, units):
        super().__init__()
        self.state_size, self.dense = [units, 3], keras.layers.Dense(units + 3, "tanh")

    def build(self, shape):
        self.dense.build((None, shape[-1] + sum(self.state_size)))

    def call(self, inputs, states):
        states = tf.split(self.dense(tf.concat([inputs, *states], 1)), self.state_size, 1)
        return states[0], states

# The model.
"""
BARE_LSTM = "keras.layers.LSTM(settings.rnn_units, return_sequences=True, return_state=True)"
NO_IMPROVEMENTS = {r" *if .*# Improvement.*\n.*\n|.*  # Improvement.*\n": ""}

EDITS = {
    ("shakespeare", "simple_rnn"): {
        CELL: "cell = keras.layers.SimpleRNN",
        OPTIMIZER: "RMSprop(learning_rate)",
        **NO_IMPROVEMENTS,
    },
    ("chatbot", "multi_head"): {
        "# The model.\n": CUSTOM_CELL,
        CELL: "cell = TwoStateCell",
        ATTENTION: "= keras.layers.MultiHeadAttention(2, 4)",
        OPTIMIZER: "SGD(learning_rate, momentum=0.9)",
    },
    ("chatbot", "additive"): {
        r"nn\.Stack\(cell.*\) for": f"{BARE_LSTM} for",
        ATTENTION: "= keras.layers.AdditiveAttention()",
        OPTIMIZER: "Adam(learning_rate)",
        **NO_IMPROVEMENTS,
    },
}


@pytest.mark.parametrize(("name", "edit"), EDITS)
def test_an_edited_copy_works_in_every_mode(recipe, tmp_path, monkeypatch, name, edit):
    source = (ROOT / f"recipes/{name}.py").read_text()
    for pattern, replacement in EDITS[name, edit].items():
        source, count = re.subn(pattern, replacement, source)
        assert count, pattern
    (tmp_path / f"{edit}.py").write_text(source)
    monkeypatch.setattr(recipes, "__path__", [str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    folder = tmp_path / "run"

    def run(*flags, stdin=""):
        return recipe(edit, f"--model_dir={folder}", *flags, stdin=stdin)

    run(*TINY[name], "--train_steps=2")
    assert "from step 2" in run(*TINY[name], "--train_steps=4").err
    assert run("--mode=eval").json["loss"] == pytest.approx(results(folder)["test"]["loss"])

    if name == "shakespeare":
        run("--mode=export")
        printed = run("--mode=sample", "--prompt=The", "--length=9").out
        exported = tf.saved_model.load(folder / "export")
        assert printed == exported.generate("The", length=9)["text"].numpy().decode() + "\n"
    else:
        flags = "--relevance=0.85", "--beam_width=2"
        run("--mode=export", *flags)
        printed = run("--mode=chat", *flags, stdin="Any tea?\n").out
        exported = tf.saved_model.load(folder / "export")
        subwords = Subwords((folder / "export/tokenizer.model").read_bytes())
        reply = exported.reply(tf.constant(subwords.encode(["Any tea?"])[0]))["reply"]
        assert printed == subwords.decode(reply.numpy()) + "\n"
