import numpy as np
import pytest

from common import UserError
from common.data import within_length


@pytest.mark.parametrize(
    ("replies", "advice"),
    [([5] * 29 + [40], "=40 "), ([5] * 900 + [70] * 299 + [500], "=70 "), ([5] * 999 + [70], "")],
)
def test_a_length_limit_that_costs_much_names_the_one_needed(capsys, replies, advice):
    lengths = np.array(replies)
    assert (within_length(lengths * 0, lengths, 32, 2048) == (lengths == 5)).all()
    said = capsys.readouterr().err
    assert f"pass --max_length{advice}" in said if advice else "pass" not in said


def test_a_small_set_stops_at_a_reply_that_no_limit_fits():
    pairs, lengths = [("Open?", "Yes."), ("Terms?", "Many.")], np.array([5, 3000])
    with pytest.raises(UserError, match=r"(?s)--max_length.*Terms\?"):
        within_length(lengths * 0, lengths, 2048, 2048, pairs)
