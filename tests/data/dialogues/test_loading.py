import itertools
import json

import pytest

from common.base.errors import UserError
from common.base.settings.run import RunSettings
from common.data.dialogues.chats import load_chats
from common.data.dialogues.loading import load_pairs


def load(tmp_path, talks, **flags):
    pairs = (pair for talk in talks for pair in itertools.pairwise(talk))
    (tmp_path / "f.tsv").write_text("".join(f"{prompt}\t{reply}\n" for prompt, reply in pairs))
    return load_pairs(RunSettings(data=str(tmp_path / "f.tsv"), **flags))


def test_no_conversation_nor_a_copy_of_it_is_in_two_splits(tmp_path):
    data = load(tmp_path, [[f"{talk} says {i}" for i in range(7)] for talk in range(100)] * 2)
    splits = [{p.split()[0] for p, _ in s} for s in (data.train, data.validation, data.test)]
    assert [len(talks) for talks in splits] == [90, 5, 5]
    assert len(set.union(*splits)) == 100


FAQ = [(f"Question {i}?", f"Answer {i}.") for i in range(30)]


def test_a_small_set_is_trained_on_whole_and_holds_nothing_out(tmp_path):
    data = load(tmp_path, FAQ)
    assert data.train == data.validation == data.test == FAQ
    assert data.held_out == ()


def test_a_small_set_can_still_be_held_out_from(tmp_path):
    data = load(tmp_path, FAQ, hold_out="always")
    assert sorted(data.train + data.validation + data.test) == sorted(FAQ)
    with pytest.raises(UserError, match=r"too few .* --hold_out=never"):
        load(tmp_path, FAQ[:2], hold_out="always")


@pytest.mark.parametrize(("talks", "turns"), [(1, 48), (4, 301)])
def test_long_conversations_are_split_in_order(tmp_path, talks, turns):
    talks = [[f"{talk} says {i}" for i in range(turns)] for talk in range(talks)]
    pairs = [pair for talk in talks for pair in itertools.pairwise(talk)]
    data = load(tmp_path, talks)
    assert data.train + data.validation + data.test == pairs
    assert len(data.validation) == len(data.test) == len(pairs) // 20


def test_chats_are_split_as_their_pairs_are_whatever_their_white_space(tmp_path):
    records = (
        {"system": f"Be {i}.", "prompt": p, "reply": f" {r}\n"} for i, (p, r) in enumerate(FAQ)
    )
    (tmp_path / "f").write_text(json.dumps(list(records)))
    settings = RunSettings(data=str(tmp_path / "f"), hold_out="always")
    (talk,) = load_chats(settings).test
    pair = talk.exchanges[0][0], talk.exchanges[0][1].strip()
    assert [pair] == load_pairs(settings).test
    assert talk.system == f"Be {FAQ.index(pair)}."
