import numpy as np
import pytest

from common.data import TaskSettings, in_folds, infer_schema, load_tables, splits, to_learn_from


def load(path, rows, **flags):
    path.write_text("x,y\n" + "".join(f"{i * 1.5},{i % 2}\n" for i in rows))
    settings = TaskSettings(data=str(path), label="y", **flags)
    tables = load_tables(settings)
    return tables, infer_schema(to_learn_from(tables, 5), settings)


@pytest.mark.parametrize(("members", "validated"), [(10, 100), (2, 40)])
def test_with_eval_data_every_row_is_trained_on(tmp_path, members, validated):
    load(tmp_path / "new.csv", range(100, 130))
    tables, schema = load(tmp_path / "old.csv", range(100), eval_data=str(tmp_path / "new.csv"))
    train, validation = in_folds(tables, schema, 5, members)
    assert (train.held_out == 0).any(axis=1).sum() == 100
    assert validation.held_out.any(axis=1).sum() == len(validation.labels) == validated


def test_rows_that_an_earlier_run_trained_on_are_not_validated_on(tmp_path):
    earlier, schema = load(tmp_path / "f.csv", range(100))
    trained = in_folds(earlier, schema, 5, 10)[0].features.numbers
    with splits.excluding([earlier.used]):
        tables, _ = load(tmp_path / "f.csv", range(200))
        _, validation = in_folds(tables, schema, 5, 10)
    assert len(validation.labels) > 50
    assert not np.isin(validation.features.numbers, trained).any()
