import numpy as np
import pytest

from common import scorecard, tf
from common.data import Classes, Label, Quantity, head_for

CASES = {
    "binary": (Label("y", "no", "yes", 0.25), [0, 1, 1, 0]),
    "multiclass": (Classes("y", ["a", "b", "c"], [0.2, 0.3, 0.5]), [0, 2, 1, 2]),
    "regression": (Quantity("y", 3.0, 2.0, -5.0, 9.0, False, "."), [-1, 3, 4, 8]),
    "poisson": (Quantity("y", 3.0, 2.0, 0.0, 90.0, True, "."), [0, 1, 2, 40]),
}


@pytest.mark.parametrize(("label", "labels"), CASES.values(), ids=CASES)
def test_the_reported_loss_is_the_training_loss_and_zero_logits_are_the_trivial_guess(
    label, labels
):
    head, labels = head_for(label), np.float32(labels)
    logits = tf.random.stateless_normal([4, head.logits_dimension], [1, 2])
    reported = head.metrics(labels, head.predictions(logits).numpy())["loss"]
    assert reported == pytest.approx(np.mean(head.loss(labels, logits)), rel=1e-4)
    np.testing.assert_allclose(head.predictions(0 * logits)[0], label.guess, rtol=1e-5)


@pytest.mark.filterwarnings("error")
def test_a_class_that_training_never_saw_counts_as_wrong():
    label, predictions = CASES["multiclass"][0], np.float32([[0.1, 0.1, 0.8]] * 2)
    assert head_for(label).metrics(np.float32([2, -1]), predictions)["accuracy"] == 0.5
    assert "confusion_matrix" in scorecard.charts(
        label, np.float32([-1, -1]), predictions, {"x": 1}
    )


def test_predictions_that_are_not_finite_give_a_loss_that_shows_it():
    scores = head_for(CASES["binary"][0]).metrics(np.float32([0, 1]), np.float32([np.nan, 0.5]))
    assert np.isnan(scores["loss"])
    assert scores["auc"] is None
