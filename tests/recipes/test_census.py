import csv
import io
import json
import shutil

import numpy as np
import pyarrow.csv
import pytest

from common import UserError, tf
from common.data import Schema, infer_schema
from common.data.tables import defaults, reading
from common.data.tables.predictions import as_cells
from common.data.tables.synthetic import synthetic_census
from recipes import census
from tests.support import SAMPLES, TINY, contents, results

SMALL = ["--hidden_units=16", "--members=5"]


def predictions(recipe, folder, path):
    outcome = recipe("census", "--mode=predict", f"--model_dir={folder}", f"--data={path}")
    return list(csv.DictReader(io.StringIO(outcome.out)))


def probabilities(rows):
    return [float(row["probability"]) for row in rows]


@pytest.mark.parametrize("flag", ["-mt=wide", "-mt=deep", "-mt=wide_deep", "--preset=plain"])
def test_each_model_learns_without_race_or_gender(recipe, tmp_path, flag):
    small = SMALL if flag.startswith("-mt") else SMALL[:1]
    log = recipe("census", "--data=builtin", flag, "-te", "3", *small, "-md", tmp_path).err
    assert results(tmp_path)["test"]["auc"] > (0.8 if "plain" in flag else 0.85)
    assert log.count("--exclude_columns") == 3


def test_only_real_rows_get_a_report_by_group(recipe, tmp_path):
    out = recipe("census", "--data=builtin", "--train_steps=1", *SMALL, "-md", tmp_path / "run").out
    assert "gender" not in out
    assert results(tmp_path / "run")["test"]["groups"] == {}
    flags = ["--mode=eval", "-md", tmp_path / "run"]
    assert recipe("census", *flags).json["groups"] == {}
    pyarrow.csv.write_csv(pyarrow.table(synthetic_census(50, seed=1)), tmp_path / "people.csv")
    groups = recipe("census", *flags, f"--eval_data={tmp_path}/people.csv").json["groups"]
    assert set(groups["gender"]) == {"female", "male"}


def test_the_run_stores_the_automatic_defaults_and_keeps_them(
    recipe, reference, tmp_path, monkeypatch
):
    folder = shutil.copytree(reference("census"), tmp_path / "run")
    saved = json.loads((folder / "run.json").read_text())["settings"]
    assert (saved["dropout"], saved["column_rate_scale"]) == (0.3, 0.3)
    before = predictions(recipe, folder, SAMPLES / "orders.csv")
    monkeypatch.setattr(defaults, "_column_rate_scale", lambda *_: 5.0)
    recipe("census", *TINY["census"], "-md", folder)
    assert predictions(recipe, folder, SAMPLES / "orders.csv") == before


def test_a_small_table_stops_once_it_overfits_unless_a_length_is_given(recipe, tmp_path):
    random = np.random.default_rng(0)
    a, b, noise = random.normal(size=(3, 200))
    pyarrow.csv.write_csv(pyarrow.table({"a": a, "b": b, "y": a + noise}), tmp_path / "noise.csv")
    folder = tmp_path / "run"

    def last_step(*flags):
        recipe("census", f"--data={tmp_path}/noise.csv", "--label=y", *flags, "-md", folder)
        return results(folder)["step"]

    assert last_step("--hidden_units=32", "--max_minutes=1e-9") == 1
    stopped = last_step()
    assert stopped < 400
    assert last_step("--train_steps=0") == stopped
    assert last_step("--train_steps=400") == 400
    last_step("--patience=99", "--train_steps=410")
    last_step("--train_steps=420")
    assert json.loads((folder / "run.json").read_text())["settings"]["patience"] == 99


def test_a_value_given_on_a_resume_is_used(recipe, reference, tmp_path):
    folder = shutil.copytree(reference("census"), tmp_path / "run")
    recipe("census", *TINY["census"], "--dropout=0", "--train_steps=21", "-md", folder)
    assert json.loads((folder / "run.json").read_text())["settings"]["dropout"] == 0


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
    (tmp_path / "f").write_text("\n".join(lines).replace(".", ","))
    monkeypatch.setattr(reading, "CHUNK_ROWS", 50)
    again = predictions(recipe, reference("census"), tmp_path / "f")
    assert probabilities(again) == pytest.approx(probabilities(rows), abs=1e-5)


def test_predicted_cells_are_never_formulas():
    cells = ["=1+1", "@SUM(A1)", "-2+3", "+cmd", "-2.5", "a=b"]
    assert as_cells(pyarrow.array(cells)).to_pylist() == [
        "'=1+1",
        "'@SUM(A1)",
        "'-2+3",
        "'+cmd",
        "-2.5",
        "a=b",
    ]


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
    flags += f" -inter 2 -intra 2 -ed {tmp_path}/out --download_if_missing=false --members=1"
    for clean in (["--clean"], []):
        recipe("census", *flags.split(), *clean)
        assert results(tmp_path)["step"] == 2 * 82
    assert results(tmp_path)["test"]["accuracy"] > 0.85
    assert (tmp_path / "out/saved_model.pb").exists()


def test_the_estimator_recipe_says_what_to_run_on_this_tensorflow(recipe, tmp_path):
    lines = recipe("census_estimator", f"--model_dir={tmp_path}", status=1).err.splitlines()
    assert len(lines) == 2
    assert "make train-census-estimator" in lines[1]


def model_for(columns, **flags):
    """Half of the columns are numbers, a tenth of which are missing, and half are categories."""
    random = np.random.default_rng(0)
    numbers = random.integers(30, size=(columns // 2, 60)).astype(float)
    numbers[random.random(numbers.shape) < 0.1] = np.nan
    cells = {f"n{i}": values for i, values in enumerate(numbers)}
    cells |= {f"c{i}": random.choice(list("abc"), 60) for i in range(columns // 2)}
    table = reading.from_columns(cells | {"y": [0, 1] * 30}, "t")
    flags = {"crosses": "n0:c1,c0:n1:n0", "hidden_units": "4"} | flags
    settings = census.Settings(label="y", **flags)
    schema = infer_schema(table, settings)
    return census.build_model(schema, settings)[0], schema.encode(table)


def test_the_model_takes_as_many_ops_for_any_number_of_columns():
    def ops(columns):
        model, features = model_for(columns)
        return len(tf.function(model).get_concrete_function(features).graph.get_operations())

    assert ops(200) == ops(4)


@pytest.mark.slow
def test_two_thousand_columns_train(recipe, tmp_path):
    values = np.random.default_rng(0).normal(size=(300, 2000))
    values[:, 0] = values[:, 1] > 0
    header = ",".join(f"c{i}" for i in range(2000))
    np.savetxt(tmp_path / "f", values, "%.4g", ",", header=header, comments="")
    flags = [f"--data={tmp_path}/f", "--label=c0", "--train_steps=1", "--xla"]
    log = recipe("census", *flags, "-md", tmp_path / "run").err
    assert "and 1,939 more columns" in log
    assert "XLA cannot" not in log
    schema = Schema.load((tmp_path / "run/assets/schema.json").read_bytes())
    assert {len(column.knots) for column in schema.numeric.values()} == {20}
    weighed = results(tmp_path / "run")["importance"]
    assert len(weighed) == 64
    assert "c1" in weighed


@pytest.mark.parametrize(
    "flags",
    [
        {"hidden_units": "1000000"},
        {"hidden_units": ",".join("8" * 17)},
        {"embedding_dim": 10**6},
        {"crosses": "a:b," * 2000},
    ],
    ids=range(4),
)
def test_a_size_past_its_limit_is_refused(flags):
    with pytest.raises(UserError, match=f"--{next(iter(flags))}.*at most"):
        model_for(4, **flags)


def test_from_python_each_mode_returns_its_result(recipe, reference, tmp_path, capsys):
    folder, orders = reference("census"), SAMPLES / "orders.csv"
    (tmp_path / "f").write_text(orders.read_text().replace("order_id", "номер").replace("ö", "o"))
    printed = probabilities(predictions(recipe, folder, tmp_path / "f"))
    (tmp_path / "f").write_text((tmp_path / "f").read_text(), "cp1251")
    flags = {"mode": "predict", "data": tmp_path / "f", "encoding": "cp1251"}
    assert census.recipe.run(model_dir=folder, **flags) == pytest.approx(printed, abs=1e-5)
    assert not capsys.readouterr().out
    assert census.recipe.run(model_dir=folder, mode="eval") == results(folder)["test"]
    path = census.recipe.run(model_dir=folder, mode="export", export_dir=tmp_path / "out")
    assert (path / "saved_model.pb").exists()


def test_a_run_starts_from_another_and_names_the_new_categories(recipe, reference, tmp_path):
    source, folder = reference("census"), tmp_path / "run"
    before = contents(source)
    (tmp_path / "f").write_text((SAMPLES / "orders.csv").read_text().replace("Porto", "Quito"))
    flags = [f"--init_from={source}", f"--data={tmp_path}/f", "-bs", "4", "--learning_rate=1e-9"]
    log = recipe("census", *flags, "--train_steps=1", "-md", folder).err
    assert "count as unknown:\n  city: 'quito'\n" in log
    assert contents(source) == before
    old, new = (predictions(recipe, each, SAMPLES / "orders.csv") for each in (source, folder))
    assert probabilities(new) == pytest.approx(probabilities(old), abs=1e-5)
