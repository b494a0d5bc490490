import numpy as np
import pytest
from hypothesis import given, strategies as st

from common.data.dialogues.buckets import bucketed, each_once, padded
from common.data.dialogues.subwords import SMALLEST, Subwords
from common.data.text.characters import UNKNOWN, Characters

SUBWORDS = Subwords(Subwords.learn(["Hello there, how are you?", "Fine, thank you."] * 5, 300))
WORDS = st.text(st.characters(categories=["L", "N", "P", "S"], exclude_characters="▁"), min_size=1)


@given(st.lists(WORDS).map(" ".join))
def test_subwords_spell_any_text_exactly(text):
    assert SUBWORDS.decode(np.array(SUBWORDS.encode([text])[0], int)) == text


@given(st.lists(st.text("Helo thr,é▁\t"), min_size=1))
def test_packed_ids_are_those_of_lists(texts):
    packed = SUBWORDS.packed(texts).last(5).starting_with(1).ending_with(2)
    expected = [[1, *ids[-5:], 2] for ids in SUBWORDS.encode(texts)]
    np.testing.assert_array_equal(packed.padded(7), padded(expected, 7))


@pytest.mark.parametrize("size", [SMALLEST, 2000])
def test_a_script_with_more_characters_than_subwords_is_spelled_exactly(size):
    points = np.random.default_rng(0).integers(0x4E00, 0x4E00 + 5000, (3000, 10))
    texts = ["".join(map(chr, row)) for row in points]
    subwords = Subwords(Subwords.learn(texts, size))
    assert len(subwords) == size
    assert [subwords.decode(np.array(ids)) for ids in subwords.encode(texts)] == texts


def test_characters_cover_all_of_unicode():
    characters = Characters(Characters.learn("a\n語🙂"))
    assert characters.decode(characters.encode("🙂語a")) == "🙂語a"
    assert characters.encode("z").tolist() == [UNKNOWN]


def test_an_epoch_holds_every_pair_in_a_few_shapes():
    random = np.random.default_rng(0)
    sources, targets = ([[i] * random.integers(1, 40) for i in range(1, 3001)] for _ in range(2))
    batch_at, per_epoch = bucketed(sources, targets, 16, seed=0)
    batches = [batch_at(step) for step in range(per_epoch)]
    assert len({(s.shape, t.shape) for s, t in batches}) <= 8
    assert {i for s, _ in batches for i in s[:, 0]} == set(range(1, 3001))
    assert all((s[:, 0] == t[:, 0]).all() for s, t in batches)
    assert not np.array_equal(batch_at(0)[0], batch_at(per_epoch)[0])
    assert sorted(i for s, _ in each_once(sources, targets) for i in s[:, 0]) == [*range(1, 3001)]


def test_one_long_reply_does_not_pad_all_the_others():
    sources, targets = [[1]] * 200, [[1] * 10] * 199 + [[1] * 500]
    batch_at, per_epoch = bucketed(sources, targets, 64, seed=0)
    assert sum(batch_at(step)[1].size for step in range(per_epoch)) < 4000
