"""Chats, and the rows that a pretrained model learns them from."""

import json
import re

import numpy as np
import pytest

from common.base.errors import UserError
from common.base.settings.run import RunSettings
from common.data.dialogues.chats import Chat, load_chats, pair_by_pair, read_chats
from common.data.dialogues.conversation import ContextOnly
from common.data.pretrained.chat_format import ChatFormat
from common.data.pretrained.packing import UNSCORED, scoring_rows, training_rows
from tests.support import tiny_llama
from tests.support.tiny_llama import END, START


@pytest.fixture(scope="module")
def format(tmp_path_factory):
    return ChatFormat(tiny_llama.write(tmp_path_factory.mktemp("llama")))


def replies_in(rows):
    scored = rows.targets[rows.targets != UNSCORED]
    return bytes(np.where(scored == END, 0, scored).tolist()).decode().split("\0")[:-1]


def text_of(rows):
    return bytes(rows.ids[rows.ids < START].tolist()).decode()


def test_the_bot_takes_its_own_part_or_else_each_in_turn(tmp_path):
    def chats(*roles):
        said = [{"role": roles[i % 2], "content": text} for i, text in enumerate("ABCD")]
        (tmp_path / "f").write_text(json.dumps({"system": "Be brief.", "messages": said}))
        return read_chats(tmp_path / "f")

    assert chats("user", "assistant") == [Chat("Be brief.", [("A", "B"), ("C", "D")])]
    assert chats("Ann", "Bo") == [*chats("user", "assistant"), Chat("Be brief.", [("B", "C")])]


def test_a_users_turn_is_no_reply_even_where_the_bots_reply_is_dropped(tmp_path):
    roles = "assistant", "user", "assistant"
    talks = [zip(roles, texts, strict=True) for texts in (("Hi", "A", "B"), ("Hi", "C", ""))]
    records = [{"messages": [{"role": r, "content": t} for r, t in talk]} for talk in talks]
    (tmp_path / "f").write_text(json.dumps(records))
    assert read_chats(tmp_path / "f") == [Chat("", [("A", "B")])]


def test_trained_pairs_are_left_out_of_the_test_chats(tmp_path):
    (tmp_path / "train").write_text("User: Tea?\nBot: Hot.\nUser: Jam?\nBot: Red.\n")
    (tmp_path / "test").write_text("User: Tea?\nBot: Hot.\nUser: Milk?\nBot: Cold.\n")
    data = load_chats(RunSettings(data=f"{tmp_path}/train", eval_data=f"{tmp_path}/test"))
    assert data.test == [Chat("", [("Milk?", "Cold.")])]


def test_a_changed_system_prompt_is_changed_data(tmp_path):
    def stamp(system):
        (tmp_path / "f").write_text(json.dumps({"system": system, "prompt": "A", "reply": "B"}))
        return load_chats(RunSettings(data=str(tmp_path / "f"))).fingerprint

    assert stamp("Be brief.") != stamp("Be kind.")


def test_only_replies_are_scored_and_a_row_has_its_system_prompt_once(format):
    chats = [
        Chat("Be brief.", [("Tea?", "No."), ("Why?", "Hot.")]),
        Chat("Be brief.", [("A", "B")]),
    ]
    (rows,) = scoring_rows(chats, format)
    assert replies_in(rows) == ["No.", "Hot.", "B"]
    assert bytes(rows.ids[rows.ids < START].tolist()).count(b"Be brief.") == 1


def test_every_pair_of_a_small_set_is_trained_on_in_an_order_set_by_the_seed(format):
    chats = [Chat("", [(f"Question {i}?", f"Answer {i}." * (1 + i))]) for i in range(30)]
    batch_at, per_epoch = training_rows(chats, format, 0, batch_size=2, seed=1)
    batches = [batch_at(step) for step in range(2 * per_epoch)]
    assert {rows.ids.shape for rows in batches} == {(2, 320)}
    assert {r for rows in batches for r in replies_in(rows)} == {c.exchanges[0][1] for c in chats}
    np.testing.assert_array_equal(batch_at(3), batches[3])


def test_a_length_that_leaves_pairs_out_names_the_one_needed(format, capsys):
    training_rows([Chat("", [("A", "B")]), Chat("", [("A", "B" * 100)])], format, 32, 2, 0)
    assert "--max_length=128" in capsys.readouterr().err


def test_a_small_set_never_loses_a_long_answer_by_default(format, tmp_path):
    def first_batch(size):
        (tmp_path / "f.csv").write_text(f"question,answer\nA,B\nYour terms?,{'B' * size}\n")
        settings = RunSettings(data=str(tmp_path / "f.csv"))
        return training_rows(load_chats(settings).train, format, 0, 2, 0, None, settings)[0](0)

    assert "B" * 2500 in replies_in(first_batch(2500))
    with pytest.raises(UserError, match=r"(?s)line 3: .Your terms.*--max_length=5056"):
        first_batch(5000)


@pytest.mark.parametrize("count", [40, 1200])
def test_the_pairs_that_are_reported_are_those_that_are_learned(format, capsys, count):
    chats = [
        Chat("", [(f"Q{i}", f"{i}.{turn} " + "é" * (i * 7 % 31)) for turn in range(1 + i % 3)])
        for i in range(count)
    ]
    batch_at, per_epoch = training_rows(chats, format, 64, 16, 0)
    learned = {reply for step in range(2 * per_epoch) for reply in replies_in(batch_at(step))}
    said, total = capsys.readouterr().err, len(pair_by_pair(chats))
    assert 0 < len(learned) < total
    assert f"Training on {len(learned):,} pairs" in said
    assert f"dropped {total - len(learned):,} pairs" in said
    assert re.search(r"earliest turns from the context of [\d,]+ pairs", said)


def test_the_printed_example_marks_what_is_learned(format, capsys):
    chat = Chat("", [("Tea?", ContextOnly("Go away.")), ("Please.", "for x in y:\n    é")])
    batch_at, _ = training_rows([chat], format, 0, 1, 0)
    assert set(replies_in(batch_at(0))) == {"for x in y:\n    é"}
    assert "Go away." in text_of(batch_at(0))
    assert capsys.readouterr().err.endswith(
        "<|start|>u\nTea?<|end|>\n<|start|>a\nGo away.<|end|>\n<|start|>u\nPlease.<|end|>\n"
        "<|start|>a\n\u27e6for x in y:\n    é<|end|>\u27e7\n"
    )


def test_a_template_that_rewrites_earlier_turns_keeps_them_as_context(tmp_path):
    thinks = "{{ '~' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    template = tiny_llama.TEMPLATE.replace("{{ m.content }}", thinks)
    format = ChatFormat(tiny_llama.write(tmp_path, template=template))
    (rows,) = scoring_rows([Chat("", [("Tea?", "No."), ("Why?", "Hot.")])], format)
    assert replies_in(rows) == ["~No.", "~Hot."]
    assert re.search(r"No\.\s+u\s+Why", text_of(rows))


def test_a_long_chat_with_a_bot_keeps_its_earlier_turns(format, tmp_path, capsys):
    (tmp_path / "f").write_text("".join(f"User: Q{i}?\nBot: A{i}.\n" for i in range(20)))
    (chat,) = read_chats(tmp_path / "f")
    assert len(chat.exchanges) == 20
    assert "kept 20 pairs" in capsys.readouterr().err


def test_indentation_does_not_merge_with_the_end_of_the_prompt(tmp_path):
    path = tiny_llama.write_with_merges(tmp_path) / "tokenizer.json"
    stored = json.loads(path.read_text())
    vocabulary, newline, space = stored["model"]["vocab"], "\u010a", "\u0120"
    vocabulary[newline + space] = vocabulary.pop("tea")
    stored["model"]["merges"] = [[newline, space]]
    path.write_text(json.dumps(stored))
    format = ChatFormat(tmp_path)
    (rows,) = scoring_rows([Chat("", [("Go on.", "  pass")])], format)
    assert replies_in(rows) == ["  pass"]
