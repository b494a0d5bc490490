import csv
import io

import numpy as np
import pytest

from common.base.backend import tf
from common.data.tables import reading
from common.data.tables.predictions import as_text
from tests.support import SAMPLES, TINY, results


def predictions(recipe, folder, path):
    outcome = recipe("census", "--mode=predict", f"--model_dir={folder}", f"--data={path}")
    return list(csv.DictReader(io.StringIO(outcome.out)))


def probabilities(rows):
    return [float(row["probability"]) for row in rows]


@pytest.mark.parametrize("kind", ["wide", "deep", "wide_deep"])
def test_each_model_learns_without_race_or_gender_and_reports_by_them(recipe, tmp_path, kind):
    log = recipe("census", "--data=builtin", "-mt", kind, "-te", "3", "-md", tmp_path).err
    scores = results(tmp_path)["test"]
    assert scores["auc"] > 0.85
    assert set(scores["groups"]["gender"]) == {"female", "male"}
    assert log.count("ignored: in --exclude_columns") == 3


@pytest.mark.parametrize("others", ["item,city", "price,days_to_deliver"])
def test_a_table_of_one_kind_of_column_trains_and_exports(recipe, tmp_path, others):
    flags = [*TINY["census"], f"--exclude_columns={others}", "--train_steps=2", "-md", tmp_path]
    recipe("census", *flags, "-ed", tmp_path / "out")
    inputs = tf.saved_model.load(tmp_path / "out").signatures["serving_default"]
    assert len(inputs.structured_input_signature[1]) == 2


def test_predict_matches_columns_by_name_and_streams(recipe, reference, tmp_path, monkeypatch):
    rows = predictions(recipe, reference("census"), SAMPLES / "orders.csv")
    assert [row["order_id"] for row in rows] == [str(7001 + i) for i in range(120)]
    names = ["price", "city", "days_to_deliver", "item"]
    lines = [";".join(names).upper(), *(";".join(row[name] for name in names) for row in rows)]
    (tmp_path / "f").write_text("\n".join(lines).replace(".", ","), "cp1252")
    monkeypatch.setattr(reading, "CHUNK_ROWS", 50)
    again = predictions(recipe, reference("census"), tmp_path / "f")
    assert probabilities(again) == pytest.approx(probabilities(rows), abs=1e-5)

    flags = [
        "--mode=eval",
        f"--model_dir={reference('census')}",
        f"--eval_data={SAMPLES}/orders.csv",
    ]
    right = [(float(row["probability"]) > 0.5) == (row["returned"] == "yes") for row in rows]
    assert recipe("census", *flags).json["accuracy"] == np.mean(right)


def test_predicted_cells_are_never_formulas():
    cells = ["=1+1", "@SUM(A1)", "-2+3", "+cmd", "-2.5", "a=b"]
    assert list(map(as_text, cells)) == ["'=1+1", "'@SUM(A1)", "'-2+3", "'+cmd", "-2.5", "a=b"]


def test_the_export_agrees_with_predict_on_columns_and_examples(recipe, reference, tmp_path):
    (tmp_path / "f").write_text("item,city,price,days_to_deliver\nCOAT,MALMÖ,9,\nkite,?,1e4,3\n")
    expected = probabilities(predictions(recipe, reference("census"), tmp_path / "f"))
    recipe("census", "--mode=export", "-md", reference("census"), "-ed", tmp_path / "out")
    served = tf.saved_model.load(tmp_path / "out").signatures
    raw = {"item": [" COAT", "kite"], "city": ["MALMÖ", "?"]}
    raw |= {"price": [9.0, 1e4], "days_to_deliver": [np.nan, 3.0]}
    by_column = served["serving_default"](**{k: tf.constant(v) for k, v in raw.items()})
    examples = [tf.train.Example(), tf.train.Example()]
    for name, values in raw.items():
        for example, value in zip(examples, values, strict=True):
            if isinstance(value, str):
                example.features.feature[name].bytes_list.value.append(value.encode())
            elif not np.isnan(value):
                example.features.feature[name].float_list.value.append(value)
    by_example = served["examples"](tf.constant([e.SerializeToString() for e in examples]))
    for answer in (by_column, by_example):
        assert answer["probability"].numpy() == pytest.approx(expected, abs=1e-5)


def test_a_command_line_for_census_main_works_and_stops_early(recipe, real_data, tmp_path):
    flags = f"-mt wide_deep -te 40 -ebe 2 -bs 400 -dd {real_data}/census -md {tmp_path} -st 0.85"
    flags += f" -inter 2 -intra 2 -ed {tmp_path}/out --download_if_missing=false"
    for clean in (["--clean"], []):
        recipe("census", *flags.split(), *clean)
        assert results(tmp_path)["step"] == 2 * 74
    assert results(tmp_path)["test"]["accuracy"] > 0.85
    assert (tmp_path / "out/saved_model.pb").exists()


def test_the_estimator_recipe_says_what_to_run_on_this_tensorflow(recipe, tmp_path):
    lines = recipe("census_estimator", f"--model_dir={tmp_path}", status=1).err.splitlines()
    assert len(lines) == 2
    assert "make train-census-estimator" in lines[1]
