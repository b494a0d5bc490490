import numpy as np
import pytest
from sklearn import metrics

from common import UserError, tf
from common.data import Label, PredictionSettings, Quantity
from common.data.tables.decisions import Interval, Threshold
from common.nn.metrics.binary import binary_metrics, groups_in_words

LABEL = Label("y", "no", "yes", 0.02, ["No", "Yes"])


def rare_positives():
    random = np.random.default_rng(0)
    probabilities = (random.beta(0.3, 12, 3000)).round(3)
    return (random.random(3000) < probabilities).astype(np.float32), probabilities


def test_the_threshold_has_the_best_f1_score():
    labels, probabilities = rare_positives()
    rule = Threshold.with_best_f1(LABEL, labels, probabilities)
    flagged = rule.columns(probabilities)["decision"] == "Yes"
    precisions, recalls, _ = metrics.precision_recall_curve(labels, probabilities)
    best = (2 * precisions * recalls / (precisions + recalls + 1e-12)).max()
    assert metrics.f1_score(labels, flagged) == pytest.approx(best)
    scores = rule.metrics(labels, probabilities)
    assert scores["precision"] == pytest.approx(metrics.precision_score(labels, flagged))
    assert scores["recall"] == pytest.approx(metrics.recall_score(labels, flagged))


def test_the_areas_are_those_of_scikit_learn_even_with_ties():
    outcome = rare_positives()
    scores = binary_metrics(*outcome)
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(*outcome))
    assert scores["pr_auc"] == pytest.approx(metrics.average_precision_score(*outcome))


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("share", [0.5, 0.9])
def test_an_interval_covers_its_share_of_new_labels(share, skewed):
    random = np.random.default_rng(0)
    predictions = random.lognormal(size=8000)
    labels = predictions * random.lognormal(0, 0.3, 8000)
    label = Quantity("y", labels.mean(), labels.std(), labels.min(), labels.max(), skewed, ".")
    rule = Interval.covering(share, label, labels[:4000], predictions[:4000])
    coverage = rule.metrics(labels[4000:], predictions[4000:])["coverage"]
    assert coverage == pytest.approx(share, abs=0.03)
    for name, bound in rule.serving_outputs(tf.constant(predictions)).items():
        assert bound.numpy() == pytest.approx(rule.columns(predictions)[name])
    with pytest.raises(UserError, match="needs 99 held-out rows"):
        Interval.covering(0.99, label, labels[:50], predictions[:50])


@pytest.mark.parametrize(
    ("flags", "task"),
    [
        ({"threshold": "0.2"}, "regression"),
        ({"threshold": "1.5"}, "binary"),
        ({"threshold": "nan"}, "binary"),
        ({"interval": 0.9}, "binary"),
    ],
)
def test_a_flag_that_does_not_fit_is_refused(flags, task):
    with pytest.raises(UserError, match=f"--{next(iter(flags))}"):
        PredictionSettings(**flags).check_task(task)


def test_only_the_largest_groups_are_printed():
    report = {f"g{i}": {"rows": i, "accuracy": 0.5} for i in range(10_000)}
    lines = groups_in_words({"zip": report}).splitlines()
    assert len(lines) == 22
    assert "g9999" in lines[-2]
    assert "9,980 more" in lines[-1]
