"""The text classifier, on a tiny BERT whose random vectors tell only the words of a text apart."""

import csv
import io
import re
import shutil
import sys

import numpy as np
import pytest
import tokenizers

import recipes
from common.base.backend import tf
from tests.support import ROOT, newest_values, results, tiny_bert
from tests.support.serving import served
from tests.support.tiny_bert import tickets, write_table

STRANGER = "zqxj 7070 vwkk"
FAQ = {
    "invoice refund charge?": 'Refunds take  5 days.\n\n  - Write to "billing", not to Zoë.',
    "parcel courier late?": "=Call the courier.",
    "password account locked?": "Reset it.",
    "please help about email?": "reset it.",
}


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return [*tiny_bert.flags(tmp_path_factory.mktemp("bert")), "--train_steps=20"]


@pytest.fixture(scope="module")
def trained(recipe, flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    recipe("classify", *flags, "--learning_rate=0.001", "-md", folder)
    return folder


@pytest.fixture(scope="module")
def faq(recipe, flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faq")
    with (folder / "faq.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *FAQ.items()])
    recipe("classify", *flags, f"--data={folder}/faq.csv", "-md", folder / "run")
    return folder / "run"


def predict(recipe, folder, path, texts, *flags):
    write_table(path, [(str(i), text) for i, text in enumerate(texts)], "id,text")
    out = recipe("classify", "--mode=predict", f"--data={path}", "-md", folder, *flags).out
    return list(csv.DictReader(io.StringIO(out)))


def test_eval_repeats_the_scores_of_training(recipe, trained):
    scores, recorded = recipe("classify", "--mode=eval", "-md", trained).json, results(trained)
    assert scores == recorded["test"]
    assert scores["accuracy"] == scores["macro_f1"] == recorded["validation"]["accuracy"] == 1
    assert 0 < recorded["min_confidence"] <= 0.5
    assert not [name for name in newest_values(trained) if "encoder" in name]


def test_predict_keeps_each_row_and_declines_what_is_unlike_the_data(recipe, trained, tmp_path):
    texts = ["my help invoice refund price", STRANGER, "", "the my locked email password"]
    rows = predict(recipe, trained, tmp_path / "new.csv", texts)
    assert list(rows[0]) == ["id", "text", "prediction", "probability", "confident"]
    assert [row["text"] for row in rows] == texts
    assert [rows[i]["prediction"] for i in (0, 2, 3)] == ["Billing", "", "Login"]
    assert [row["confident"] for row in rows] == ["true", "false", "false", "true"]

    rows = predict(recipe, trained, tmp_path / "new.csv", texts, "--min_confidence=0")
    assert [row["confident"] for row in rows] == ["true", "true", "false", "true"]


def test_an_faq_gives_its_own_answers_or_the_fallback(recipe, faq):
    assert results(faq)["test"] == {}
    stdin = f"Parcel late courier?\npassword account locked\n{STRANGER}\n"
    out = recipe("classify", "--mode=chat", "--fallback=Ask us.", "-md", faq, stdin=stdin).out
    assert out.splitlines() == ["=Call the courier.", "Reset it.", "Ask us."]


@pytest.mark.slow
def test_the_server_replies_exactly_as_written(faq):
    with served("classify", faq, "--fallback=Ask us.") as (_, ask):
        for question, answer in (FAQ | {STRANGER: "Ask us."}).items():
            (choice,) = ask(question, [{"role": "system", "content": "Be brief."}]).choices
            assert (choice.message.content, choice.finish_reason) == (answer, "stop")


def test_a_copy_without_the_improvements_gives_a_softmax(recipe, flags, tmp_path, monkeypatch):
    source, count = re.subn(
        r".*  # Improvement.*\n", "", (ROOT / "recipes/classify.py").read_text()
    )
    assert count == 2
    (tmp_path / "softmax.py").write_text(source)
    monkeypatch.setattr(recipes, "__path__", [str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    folder = tmp_path / "run"
    recipe("softmax", *flags, "--learning_rate=0.001", "-md", folder, "-ed", tmp_path / "out")
    assert results(folder)["validation"]["accuracy"] == pytest.approx(
        results(folder)["validation"]["head_accuracy"]
    )
    model = tf.saved_model.load(tmp_path / "out")
    assert model.classify(tf.constant([[5, 6, 7]]))["probability"] >= 1 / 3


def test_an_export_predicts_as_the_recipe_does(recipe, trained, tmp_path):
    texts = ["my help invoice refund price", STRANGER, "", "late parcel " * 20]
    rows = predict(recipe, trained, tmp_path / "new.csv", texts)
    recipe("classify", "--mode=export", f"--export_dir={tmp_path}/out", "-md", trained)
    tokenizer = tokenizers.Tokenizer.from_file(tmp_path / "out/tokenizer.json").compile()
    ids = [list(tokenizer.encode(text, add_special_tokens=False).ids) for text in texts]
    model = tf.saved_model.load(tmp_path / "out")
    found = model.classify(tf.ragged.constant(ids).to_tensor(-1))
    assert found["prediction"].numpy().tolist() == [row["prediction"].encode() for row in rows]
    assert found["confident"].numpy().tolist() == [row["confident"] == "true" for row in rows]
    expected = [float(row["probability"]) for row in rows]
    np.testing.assert_allclose(found["probability"], expected, atol=1e-4)


@pytest.mark.slow
def test_tuning_the_whole_model_learns_from_the_end_of_a_long_text(recipe, flags, tmp_path):
    rows = [("please help " * tiny_bert.WINDOW + text, label) for text, label in tickets(150)]
    data = f"--data={write_table(tmp_path / 'long.csv', rows)}"
    tuning = "--tuning=full", "--learning_rate=0.0003", "--train_steps=40"
    recipe("classify", *flags, data, *tuning, "-md", tmp_path / "run")
    assert results(tmp_path / "run")["test"]["accuracy"] == 1
    assert [name for name in newest_values(tmp_path / "run") if "encoder" in name]
    scores = recipe("classify", "--mode=eval", "-md", tmp_path / "run").json
    assert scores == results(tmp_path / "run")["test"]


@pytest.mark.slow
def test_init_from_adds_a_class_and_keeps_the_old_ones(recipe, flags, trained, tmp_path):
    data = write_table(tmp_path / "more.csv", [(STRANGER, "Spam"), ("price price", "Billing")])
    recipe("classify", *flags, f"--data={data}", f"--init_from={trained}", "-md", tmp_path / "run")
    rows = predict(recipe, tmp_path / "run", tmp_path / "new.csv", [STRANGER, "my late parcel"])
    assert [row["prediction"] for row in rows] == ["Spam", "Delivery"]


def test_damaged_vectors_are_computed_again(recipe, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    (folder / "vectors.npz").write_bytes(b"PK\x03\x04")
    assert recipe("classify", "--mode=eval", "-md", folder).json == results(trained)["test"]


def test_another_encoder_is_refused(recipe, trained, tmp_path):
    other = f"--pretrained={tiny_bert.write(tmp_path, seed=1)}"
    log = recipe("classify", "--mode=eval", other, "-md", trained, status=1).err
    assert "holds another model" in log


@pytest.mark.parametrize("value", ["90", "-1", "nan", "high"])
def test_a_threshold_must_be_a_probability(recipe, tmp_path, value):
    log = recipe("classify", f"--min_confidence={value}", "-md", tmp_path, status=1).err
    assert "must be auto, or from 0 to 1" in log
