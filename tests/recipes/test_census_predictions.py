"""Drift, text, thresholds, intervals and DataFrames, from training to export."""

import csv
import io

import pandas as pd
import pyarrow as pa
import pytest

from common import UserError, tf
from common.data import Schema
from common.data.tables import reading
from common.hardware import evaluation
from recipes import census
from tests.support import ROOT, results

CASES = ROOT / "tests/data/tables/cases"
SMALL = {"hidden_units": 8, "batch_size": 64, "train_steps": 80, "epochs_between_evals": 20}
SMALL |= {"learning_rate": 0.03}


def rows_of(outcome):
    return list(csv.DictReader(io.StringIO(outcome.out)))


@pytest.fixture(scope="module")
def houses(recipe, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("run"), (f"--{k}={v}" for k, v in SMALL.items())
    recipe("census", f"--data={CASES}/houses.csv", "--label=price", "-md", folder, *flags)
    return folder


def test_drift_stops_predict_before_any_answer_and_eval_names_it(
    recipe, houses, tmp_path, monkeypatch
):
    table = pd.read_csv(CASES / "houses.csv")
    table.loc[50:, "area"] //= 11
    table.assign(price=table.price + 1).to_csv(tmp_path / "f.csv", index=False)
    monkeypatch.setattr(reading, "CHUNK_ROWS", 50)
    flags = ["census", "-md", houses, f"--data={tmp_path}/f.csv"]
    refused = recipe(*flags, "--mode=predict", status=1)
    assert not refused.out
    assert "area is out of range" in refused.err
    assert "--allow_drift" in refused.err
    marks = [row["drift"] for row in rows_of(recipe(*flags, "--mode=predict", "--allow_drift"))]
    assert marks == [""] * 50 + ["area out of range"] * (len(table) - 50)
    assert list(recipe(*flags, "--mode=eval").json["drift"]) == ["area"]


def test_an_interval_needs_no_new_training(recipe, houses):
    flags = ["census", "-md", houses, "--interval=0.9"]
    outcome = recipe(*flags, "--mode=predict", f"--data={CASES}/houses.csv")
    rows = pd.read_csv(io.StringIO(outcome.out))
    assert list(rows)[4:] == ["prediction", "lower", "upper"]
    assert "Warning" not in outcome.err
    assert rows.price.between(rows.lower, rows.upper).mean() > 0.85
    assert recipe(*flags, "--mode=eval").json["coverage"] > 0.75


def test_a_dataframe_of_text_alone_trains_predicts_and_exports(tmp_path):
    frame = pd.read_csv(CASES / "reviews.csv").drop(columns="plan")
    run = {"model_dir": tmp_path / "run", "xla": False}
    census.recipe.run(data=frame, label="unhappy", export_dir=tmp_path / "out", **run, **SMALL)
    scores = results(tmp_path / "run")["test"]
    assert min(scores["auc"], scores["precision"], scores["recall"]) > 0.95

    new = frame[["review"]].head(20)
    probabilities = census.recipe.run(mode="predict", data=pa.table(new), **run)
    columns = census.recipe.run(mode="predict", data=new, threshold=0.5, explain=1, **run)
    assert columns["probability"] == pytest.approx(probabilities)
    assert columns["decision"].tolist() == frame.unhappy.head(20).astype(str).tolist()
    assert columns["reason_1"][0].startswith(f"review={new.review[0]} (-0.")
    served = tf.saved_model.load(tmp_path / "out").signatures["serving_default"]
    exported = served(review=tf.constant(new.review.tolist()))
    assert exported["probability"].numpy() == pytest.approx(probabilities, abs=1e-5)
    assert exported["decision"].numpy().astype(str).tolist() == columns["decision"].tolist()

    assert census.recipe.run(mode="eval", data=frame, **run) == scores
    with pytest.raises(UserError, match="data=frame"):
        census.recipe.run(mode="eval", **run)


def test_the_textbook_model_reads_no_text(recipe, tmp_path):
    flags = f"--data={CASES}/reviews.csv", "--label=unhappy", "--train_steps=2"
    recipe("census", "--preset=plain", *flags, f"--model_dir={tmp_path}")
    schema = Schema.load((tmp_path / "assets/schema.json").read_bytes())
    assert (list(schema.categorical), schema.text) == (["plan"], {})


def test_the_compiled_model_of_a_long_file_gives_the_same_answers(houses, monkeypatch):
    frame = pd.read_csv(CASES / "houses.csv")
    usual = census.recipe.run(mode="predict", data=frame, model_dir=houses)
    monkeypatch.setattr(evaluation, "ROWS_BEFORE_COMPILING", 0)
    compiled = census.recipe.run(mode="predict", data=frame, model_dir=houses)
    assert compiled == pytest.approx(usual, rel=1e-5)
