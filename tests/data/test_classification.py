"""Reading, splitting, batching and scoring the text classifier's data."""

import collections
import json

import numpy as np
import pandas as pd
import pytest

from common.base.errors import UserError
from common.base.flags import InMemory
from common.data import TextSettings, load_texts, shuffled_texts
from common.data.classification.predictor import choose_threshold
from common.data.classification.reading import read_examples
from common.data.classification.scores import summarize
from tests.support.tiny_bert import tickets, write_table

FAQ = [("When do you open on Sundays?", "At 9, as usual."), ("Do you ship?", "Yes.\n\n  - By post")]
TICKETS = [("My card is still not here", "Cards"), ("Refund, please", "Billing"), ("Lost", "Cards")]


def read(path, **flags):
    return read_examples(str(path), TextSettings(**flags))


def frame(rows, *names):
    return pd.DataFrame(rows, columns=names)


@pytest.mark.parametrize(
    ("name", "header", "options"),
    [
        ("a.csv", ("text", "label"), {}),  # With the index that pandas adds.
        ("a.csv", ("Customer Message", "Issue Category"), {"sep": ";", "encoding": "utf-8-sig"}),
        ("a.csv", ("text", "Team"), {"index": False}),
        ("a.csv", ("text", "label"), {"index": False, "header": False}),
        ("a.txt", ("Utterance", "Intent"), {"sep": "\t", "encoding": "utf-16"}),
        ("a.csv.gz", ("question", "category"), {"lineterminator": "\r\n"}),
        ("a.zip", ("text", "label"), {}),
    ],
)
def test_a_table_needs_no_flags(tmp_path, name, header, options):
    frame(TICKETS, *header).to_csv(tmp_path / name, **options)
    assert read(tmp_path / name) == TICKETS


@pytest.mark.parametrize("header", [("Questions", "Answers"), ("Customer question", "Our answer")])
@pytest.mark.parametrize("suffix", ["csv", "excel", "parquet"])
def test_an_faq_with_other_columns_needs_no_flags(tmp_path, header, suffix):
    path = tmp_path / f"faq.{suffix.replace('excel', 'xlsx')}"
    table = frame(FAQ, *header).assign(Category="Shop", ID=[1, 2])
    getattr(table, f"to_{suffix}")(path, index=False)
    assert read(path) == FAQ


def test_an_faq_may_be_in_any_dialogue_format(tmp_path):
    records = (json.dumps({"question": question, "answer": answer}) for question, answer in FAQ)
    (tmp_path / "faq.jsonl").write_text("\n".join(records))
    frame(FAQ, "q", "a").to_csv(tmp_path / "faq.csv", index=False, header=False)
    assert read(tmp_path / "faq.jsonl") == read(tmp_path / "faq.csv") == FAQ


def test_a_data_frame_is_a_table():
    data = load_texts(TextSettings(data=InMemory.of(frame(TICKETS, "text", "label"))))
    assert (sorted(data.train), data.name) == (sorted(TICKETS), "<DataFrame>")


def test_a_subject_line_is_joined_to_its_body(tmp_path):
    rows = [("Late", "Where is it?", "a"), ("Refund", "", "b"), ("", "Hello", "b"), ("", "", "a")]
    path = write_table(tmp_path / "a.csv", rows, "Subject,Body,Queue")
    expected = [("Late\nWhere is it?", "a"), ("Refund", "b"), ("Hello", "b")]
    assert read(path, label="Queue") == expected
    assert read(path, label="queue", text_column="subject, body") == expected


def test_spellings_of_a_label_are_one_class_and_missing_labels_are_none(tmp_path):
    labels = ["Café", "CAFÉ", "Cafe\u0301", "Café", "NA", "None", "NULL", ""]
    path = write_table(tmp_path / "a.csv", [(f"text {i}", each) for i, each in enumerate(labels)])
    assert [label for _, label in read(path)] == ["Café"] * 4 + ["NA", "None"]


def test_answers_that_differ_only_in_spaces_are_one_class(tmp_path):
    rows = [("One?", "Yes. "), ("Two?", "Yes."), ("Three?", "Yes."), ("Four?", "YES.")]
    path = write_table(tmp_path / "a.csv", rows, "question,answer")
    assert [answer for _, answer in read(path)] == ["Yes."] * 3 + ["YES."]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "body,category,topic\nHi,a,b\nBye,c,d\n", "not clear which columns"),
        ("a.csv", "What the customer wrote,Team\n" + "Hi,a\nHo,a\nHa,b\n" * 2, "not clear which"),
        ("a.csv", "subject,body,answer,queue\nHi,Help,No,a\nHo,Me,Yes,b\n", "not clear which"),
        ("a.csv", "text,label\nHi,a\nHo,a\n", "from 2 to 10,000 classes"),
        ("a.csv", "text,label\n" + "".join(f"{'ab'[i % 2]},t{i}\n" for i in range(9)), "swapped"),
        ("a.txt", "".join(f"This is line {i} here.\n" for i in range(9)), "consecutive lines"),
        ("a.jsonl", '{"text": "Hi", "label": "a"}\n', "CSV, TSV, Excel or Parquet"),
    ],
)
def test_unclear_data_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        load_texts(TextSettings(data=str(tmp_path / name)))


def test_the_split_ignores_order_and_copies_and_spares_small_classes(tmp_path):
    rows = [*tickets(300), *((f"rare {i}", "Rare") for i in range(10))]
    copied = [*reversed(rows), *((f"{text}  ", label) for text, label in rows[:99])]
    first, second = (
        load_texts(TextSettings(data=str(write_table(tmp_path / "a.csv", each))))
        for each in (rows, copied)
    )
    splits = first.train, first.validation, first.test
    assert splits == (second.train, second.validation, second.test)
    assert sorted(first.train + first.validation + first.test) == sorted(set(rows))
    assert len(first.validation) == len(first.test) == len(set(rows)) // 10
    assert collections.Counter(label for _, label in first.train)["Rare"] == 10


def test_an_epoch_has_every_text_whole_in_batches_of_few_shapes():
    lengths = np.random.default_rng(0).integers(1, 700, 200)
    ids = [np.full(length, i) for i, length in enumerate(lengths)]
    batch_at, steps = shuffled_texts(ids, np.arange(200), 8, seed=0, window=256)
    batches = [batch_at(step) for step in range(steps, 2 * steps)]
    assert {label for _, labels in batches for label in labels} == set(range(200))
    for tokens, labels in batches:
        np.testing.assert_array_equal((tokens == labels[:, None]).sum(axis=1), lengths[labels])
    assert len({tokens.shape for tokens, _ in batches}) <= 7


def test_the_threshold_answers_known_classes_or_declines_unknown_ones():
    probabilities = np.linspace(0, 0.5, 101)
    assert choose_threshold(probabilities, np.ones(101, bool)) == 0.05
    assert choose_threshold(probabilities, np.zeros(101, bool)) == 0.4
    assert choose_threshold(probabilities + 0.5, np.ones(101, bool)) == 0.5


def test_the_scores_of_a_worked_example():
    labels, predictions = ["a", "A", "b", "b", "new"], np.array(list("aaaba"), object)
    scores = summarize(labels, predictions, np.array([0.9, 0.8, 0.6, 0.4, 0.1]), 0.5, ["a", "b"])
    assert (scores["accuracy"], scores["answered"], scores["unknown_declined"]) == (0.6, 0.6, 1)
    assert scores["macro_f1"] == pytest.approx((2 / 3 + 2 / 3 + 0) / 3)
    assert scores["accuracy_when_answered"] == pytest.approx(2 / 3)
    assert scores["most_confused"][0] == {"label": "b", "prediction": "a", "count": 1}
    curve = [tuple(row.values()) for row in scores["accuracy_by_share_answered"]]
    assert curve == [(1, 0.6, 0.1), (0.8, 0.75, 0.4), (0.6, pytest.approx(2 / 3), 0.6)]
