import numpy as np
import pyarrow as pa
import pytest

from common import nn, tf
from common.data import PredictionSettings, RawColumns, infer_schema, load_tables
from common.data.tables import words
from common.data.tables.reading import from_columns

TEXTS = ["Not good, NOT good at all!", "It isn't bad 👍👍", "ΟΔΟΣ İyi", "很好吃 but good", "", "?!"]


def test_the_export_reads_text_as_training_does():
    table = from_columns({"a": TEXTS * 2, "b": TEXTS[::-1] * 2, "y": [0, 1] * 6}, "t")
    schema = infer_schema(table, PredictionSettings(label="y", text_columns="a,b"))
    assert {"not good", "isnt", "👍", "好 吃"} <= set(schema.text["a"].terms)
    new = [*TEXTS, "unheard of", " ".join(TEXTS)]
    ours = schema.encode(from_columns({"a": new, "b": new}, "t"))
    exported = RawColumns(schema).encode({"a": tf.constant(new), "b": tf.constant(new)})
    for expected, found in zip(ours, exported, strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("form", "values", "is_text"),
    [
        ("order {} came late and broken", 100, True),
        ("这家店的第{}道菜很好吃", 100, True),
        ("strongly agree with option {}", 5, False),
        ("Ann Smith{}", 100, False),
        ("a3f-b{}-cc-de-f0", 100, False),
    ],
)
def test_text_is_told_from_categories_and_ids(form, values, is_text):
    cells = pa.chunked_array([[form.format(i % values) for i in range(100)]])
    assert words.is_text(cells) == is_text


def test_the_layer_is_linear_in_each_columns_normalized_tf_idf():
    columns = [words.Text(["a", "b"], [3, 4], 2, ""), words.Text(["c"], [2], 2, "")]
    layer, ids = nn.BagOfWords(columns, 1, rate_scale=2), np.int32([[2, 1, 1, 0], [0, 0, 0, 0]])
    layer(ids)
    layer.table.assign(np.float32([[9], [1], [10], [9], [100]]))
    assert layer(ids).numpy().ravel() == pytest.approx([2 * (0.6 + 8 + 100), 0])


def test_copies_of_a_text_stay_in_one_split_and_it_is_still_an_input(tmp_path):
    labels = np.random.default_rng(0).integers(2, size=100)
    rows = [
        f"{i * 0.37},the parcel number {i % 100} was here,{labels[i % 100]}" for i in range(300)
    ]
    (tmp_path / "f.csv").write_text("\n".join(["x,note,y", *rows]))
    settings = PredictionSettings(data=str(tmp_path / "f.csv"), label="y")
    tables = load_tables(settings)
    assert not set(tables.train.categories("note")) & set(tables.test.categories("note"))
    assert "note" in infer_schema(tables.train, settings).text
