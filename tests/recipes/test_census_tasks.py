"""Multiclass labels, regression and dates, from training to export."""

import csv
import io

import numpy as np
import pytest
from sklearn import metrics

from common import tf
from common.data import TrainingData
from tests.support import TINY, newest_values, results

OUTPUT_KERNEL = "model/ensemble/wide_deep/deep/sequential/dense/kernel.1"


@pytest.mark.parametrize("task", ["multiclass", "regression"])
@pytest.mark.slow
def test_a_date_decides_the_label_and_all_modes_agree(recipe, tmp_path, task):
    random = np.random.default_rng(0)
    days = np.datetime64("2024-01-01") + random.integers(700, size=500)  # From a Monday.
    weekday = (days - days.min().astype("M8[Y]")).astype(int) % 7
    kinds = np.array(["Work", "Friday", "Rest"])[np.digitize(weekday, [4, 5])]
    labels = kinds if task == "multiclass" else 1e6 * np.exp(weekday + random.random(500) / 5)
    spelled = [day.item().strftime("%d.%m.%Y") for day in days]
    noise = random.random(500).astype(np.float32)
    rows = [f"{day},{x},{y}" for day, x, y in zip(spelled, noise, labels, strict=True)]
    (tmp_path / "f").write_text("\n".join(["day,noise,y", *rows[100:]]))
    (tmp_path / "new").write_text("\n".join(["day,noise,y", *rows[:100]]))
    spelled, noise, labels = spelled[:100], noise[:100], labels[:100]
    data, folder = f"--data={tmp_path}/f", f"--model_dir={tmp_path}/run"

    flags = "--label=y --hidden_units=16 --members=5 -bs 64 -te 25 -ebe 25 --learning_rate=0.02"
    out = recipe("census", data, folder, *flags.split(), "-ed", tmp_path / "out").out
    outcome, error = results(tmp_path / "run"), "loss" if task == "multiclass" else "rmse"
    assert outcome["task"] == task
    assert outcome["test"][error] < outcome["baseline"][error] / 4
    assert "trivial guess" in out
    assert outcome["importance"]["day"] > 10 * abs(outcome["importance"]["noise"])

    printed = recipe(
        "census", f"--data={tmp_path}/new", folder, "--mode=predict", "--explain=1"
    ).out
    predicted = list(csv.DictReader(io.StringIO(printed)))
    # One row in seven has the weekday of the typical date, so its own date changes little.
    assert np.mean([row["reason_1"].startswith(f"day={row['day']} (") for row in predicted]) > 0.8
    scores = recipe("census", folder, "--mode=eval", f"--eval_data={tmp_path}/new").json
    served = tf.saved_model.load(tmp_path / "out").signatures["serving_default"]
    exported = served(day=tf.constant(spelled), noise=tf.constant(noise))["prediction"].numpy()
    answers = [row["prediction"] for row in predicted]
    if task == "multiclass":
        shares = [[float(row[f"probability_{c}"]) for c in sorted(set(kinds))] for row in predicted]
        shares /= np.sum(shares, axis=1, keepdims=True)
        assert scores["loss"] == pytest.approx(metrics.log_loss(labels, shares), abs=1e-4)
        assert [name.decode() for name in exported] == answers
    else:
        values = np.array(answers, float)
        assert scores["r2"] == pytest.approx(metrics.r2_score(labels, values), abs=1e-4)
        assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(labels, values), 1e-3)
        assert exported == pytest.approx(values, 1e-4)


@pytest.mark.slow
def test_a_member_learns_nothing_from_the_fold_that_it_holds_out(recipe, tmp_path, monkeypatch):
    def head_after(name, flip):
        def tampered(*arguments):
            rows = encode(*arguments)
            flipped = np.abs(rows.train.labels - flip * rows.train.held_out[:, 0])
            return rows._replace(train=rows.train._replace(labels=flipped))

        monkeypatch.setattr(TrainingData, "encode", tampered)
        flags = [*TINY["census"], "--members=2", "--folds=2", "--train_steps=5"]
        recipe("census", *flags, "-md", tmp_path / name)
        return newest_values(tmp_path / name)[OUTPUT_KERNEL].reshape(2, -1)

    encode = TrainingData.encode
    plain, flipped = head_after("plain", 0), head_after("flipped", 1)
    np.testing.assert_array_equal(plain[0], flipped[0])
    assert np.abs(plain[1] - flipped[1]).max() > 1e-3
