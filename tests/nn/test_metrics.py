import numpy as np
import pytest
from sklearn import metrics

from common.nn.metrics.binary import binary_metrics, by_group
from common.nn.metrics.pictures import CELL, MARGIN, heat_map
from common.nn.metrics.replies import reply_metrics


@pytest.mark.parametrize("digits", [1, 6])  # With many ties, and with few.
def test_binary_metrics_agree_with_scikit_learn(digits):
    random = np.random.default_rng(0)
    scores = random.uniform(0.06, 0.94, 2000).round(digits)
    labels = random.random(2000) < scores**2
    expected = {
        "loss": metrics.log_loss(labels, scores),
        "accuracy": metrics.accuracy_score(labels, scores > 0.5),
        "auc": metrics.roc_auc_score(labels, scores),
        "pr_auc": metrics.average_precision_score(labels, scores),
    }
    assert binary_metrics(labels, scores) == pytest.approx(expected, abs=1e-9)


def test_error_rates_by_group():
    groups, labels = np.array(list("aaaab")), np.array([0, 0, 0, 1, 1])
    report = by_group(groups, labels, np.array([0.9, 0.1, 0.1, 0.1, 0.9]))
    assert list(report["a"].values()) == [4, 0.5, 1 / 3, 1.0]
    assert list(report["b"].values()) == [1, 1.0, None, 0.0]


@pytest.mark.filterwarnings("error")
def test_a_heat_map_shades_each_cell_and_takes_any_text_for_a_label():
    weights = np.array([[0, 1, 0.5], [1, 0, 0]])
    pixels = heat_map(weights, ["▁да", r"$\\oops{$"], ["a", "雨", ""])
    assert (pixels.shape, pixels.dtype) == ((MARGIN + 2 * CELL, MARGIN + 3 * CELL, 3), np.uint8)
    reds = pixels[MARGIN + CELL // 2 :: CELL, MARGIN + CELL // 2 :: CELL, 0]
    assert np.digitize(reds, [50, 200]).tolist() == [[2, 0, 1], [0, 2, 2]]


def test_reply_variety():
    replies = ["i do not know", "i do not know", "we do", "no"]
    found = reply_metrics(replies, replies)
    assert found == pytest.approx(
        {"distinct_1": 6 / 11, "distinct_2": 4 / 7, "distinct_replies": 0.75}
        | {"commonest_reply_share": 0.5, "bleu": 100, "chrf": 100}
    )
