import numpy as np
import pytest

from common.data import Chat, Replay
from common.data.pretrained import forgetting
from common.data.pretrained.comparison import Examination

FAQ = [Chat("Be brief.", [(f"Question {i}?", "An answer of a usual length.")]) for i in range(300)]


def size(chats):
    return sum(len("".join(chat.exchanges[0])) + 40 for chat in chats)


def test_replay_adds_its_share_and_keeps_every_chat_in_order():
    mixed = Replay(FAQ, 0.2)(FAQ, np.random.default_rng(0))
    assert [chat for chat in mixed if chat in FAQ] == FAQ
    assert size(FAQ) / size(mixed) == pytest.approx(0.8, abs=0.03)
    assert {chat.system for chat in mixed} == {"Be brief."}
    assert Replay(FAQ, 0)(FAQ, np.random.default_rng(0)) == FAQ


def test_replay_neither_contradicts_the_data_nor_teaches_the_measured_questions():
    own = Chat("", [("list three colors.", "We sell only black.")])
    mixed = Replay([own], 0.9)([own] * 99, np.random.default_rng(0))
    replayed = {chat.exchanges[0][0].rstrip(".?") for chat in mixed if chat != own}
    assert len(replayed) > 100
    assert not replayed & {"List three colors", *(q.rstrip(".?") for q in forgetting.QUESTIONS)}


def test_lost_answers_are_recorded_and_warned_of(capsys):
    right = {"List three fruits": "Apples, pears and figs.", "What do bees make?": "Honey."}
    wrong = dict.fromkeys(right, "Yes, for Android and iOS.")
    base = Examination({"loss": 3.0}, {"loss": 4.0}, ("validation", "test"), right)
    assert base.compare_with_base(base)[0]["forgetting"]["tuned_correct"] == 2
    assert not capsys.readouterr().err
    entries, _ = base._replace(replies=wrong, test={"loss": 1.0}).compare_with_base(base)
    assert entries == {
        "base": {"validation": {"loss": 3.0}, "test": {"loss": 4.0}},
        "forgetting": {"questions": 2, "base_correct": 2, "tuned_correct": 0, "lost": wrong},
    }
    assert '"List three fruits" it now says "Yes, for Android' in capsys.readouterr().err
