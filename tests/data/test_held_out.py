"""No held-out example is also trained on, and --eval_data leaves none unused."""

import numpy as np
import pytest

from common import RunSettings, UserError
from common.data import load_labelled, load_pairs, load_text


def prose(lines, seed=0):
    words = np.random.default_rng(seed).integers(10**6, size=(lines, 5))
    return "".join(" ".join(map(str, line)) + "\n" for line in words)


@pytest.fixture
def settings(tmp_path):
    def make(data, eval_data="", suffix=".txt", **flags):
        for name, content in (("data", data), ("eval_data", eval_data)):
            if content:
                (tmp_path / f"{name}{suffix}").write_text(content)
                flags[name] = str(tmp_path / f"{name}{suffix}")
        return RunSettings(**flags)

    return make


def test_a_text_that_is_there_twice_is_held_out_once(settings):
    data = load_text(settings(prose(1000) * 2))
    held_out, trained = (data.validation + data.test).splitlines(), set(data.train.splitlines())
    assert len(held_out) > 190
    assert len(trained & set(held_out)) <= 6  # A copy is told by 100 characters, or three lines.


def test_a_text_that_only_repeats_itself_has_no_held_out_split(settings):
    assert load_text(settings(prose(10) * 100)).held_out == ()


def test_a_pair_that_recurs_in_other_conversations_is_not_trained_on(settings):
    talks = (f"Hello {i}\nHow are you?\nFINE, thanks.\nBye {i}\n\n" for i in range(400))
    data = load_pairs(settings("".join(talks), dialogue_format="lines"))
    assert ("How are you?", "FINE, thanks.") in data.test
    assert not set(data.train) & set(data.validation + data.test)


def test_with_eval_data_all_the_text_is_used(settings):
    data = load_text(settings(prose(1000), prose(20, seed=1)))
    assert (data.train + data.validation, data.test) == (prose(1000), prose(20, seed=1))


@pytest.mark.parametrize(
    ("load", "header"), [(load_pairs, "prompt,reply\n"), (load_labelled, "text,label\n")]
)
def test_with_eval_data_every_row_is_used_and_none_twice(settings, load, header):
    def rows(numbers):
        return header + "".join(f"question {n},answer {n % 7}\n" for n in numbers)

    data = load(settings(rows(range(1200)), rows(range(1190, 1230)).upper(), ".csv"))
    assert (len(data.train) + len(data.validation), len(data.test)) == (1200, 30)
    with pytest.raises(UserError, match="used in training"):
        load(settings(rows(range(1200)), rows(range(30)), ".csv"))
