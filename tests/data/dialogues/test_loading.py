import itertools

import pytest

from common.base.errors import UserError
from common.base.settings.run import RunSettings
from common.data.dialogues.loading import load_pairs


def load(tmp_path, talks):
    pairs = (pair for talk in talks for pair in itertools.pairwise(talk))
    (tmp_path / "f.tsv").write_text("".join(f"{prompt}\t{reply}\n" for prompt, reply in pairs))
    return load_pairs(RunSettings(data=str(tmp_path / "f.tsv")))


def test_no_conversation_nor_a_copy_of_it_is_in_two_splits(tmp_path):
    data = load(tmp_path, [[f"{talk} says {i}" for i in range(4)] for talk in range(100)] * 2)
    splits = [{p.split()[0] for p, _ in s} for s in (data.train, data.validation, data.test)]
    assert [len(talks) for talks in splits] == [90, 5, 5]
    assert len(set.union(*splits)) == 100


def test_too_few_conversations_are_refused(tmp_path):
    with pytest.raises(UserError, match="has 2 distinct conversations"):
        load(tmp_path, [["hi", "ho"], ["yes", "no"]])
