import numpy as np
import pytest

from common import UserError, keras, nn, tf

X = np.random.default_rng(0).normal(size=(6, 3, 4)).astype(np.float32)  # [rows, members, inputs]


def three_members(*layers, **options):
    return nn.Ensemble(nn.MemberSequential(layers), (X,), members=3, **options)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "hidden",
    [
        lambda: keras.layers.Dense(5, "tanh"),
        lambda: keras.layers.Dense(5, use_bias=False),
        keras.layers.LayerNormalization,
    ],
    ids=["dense", "dense with options", "another layer"],
)
def test_training_one_member_changes_no_other(hidden):
    model = three_members(hidden(), keras.layers.Dense(1))
    only_the_first_trains = np.tile(np.float32([0, 1, 1]), (6, 1))
    before = model.network(X).numpy()
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((model.member_logits((X,), only_the_first_trains) - 1) ** 2)
    weights = model.trainable_variables
    keras.optimizers.SGD(0.01).apply(tape.gradient(loss, weights), weights)
    assert (model.network(X).numpy() != before).any(axis=(0, 2)).tolist() == [True, False, False]


def test_a_row_is_validated_only_by_the_members_that_held_it_out():
    model = three_members(keras.layers.Dense(2))
    each = model.network(X).numpy()
    np.testing.assert_allclose(model((X,)), each.mean(axis=1), atol=1e-6)
    held_out = np.tile(np.float32([1, 0, 1]), (6, 1))
    np.testing.assert_allclose(model((X,), held_out), each[:, ::2].mean(axis=1), atol=1e-6)


def test_weights_that_all_members_would_share_are_refused():
    with pytest.raises(UserError, match="MemberSequential"):
        nn.Ensemble(keras.layers.Dense(1), (X,), members=3)
    assert nn.Ensemble(keras.layers.Dense(1), (X[:, :1],), members=1).trainable_weights


def test_temperature_scaling_corrects_an_overconfident_model_on_held_out_rows():
    true_logits = np.linspace(-3, 3, 50, dtype=np.float32)[:, None, None]
    features = (2 * true_logits,)
    model = nn.Ensemble(keras.layers.Identity(), features, calibration=nn.TemperatureScaling())
    np.testing.assert_array_equal(model(features), features[0][:, 0])

    def gradients(held_out):
        with tf.GradientTape() as tape:
            logits = model.member_logits(features, np.full((50, 1), held_out, np.float32))
            loss = tf.nn.sigmoid_cross_entropy_with_logits(tf.sigmoid(true_logits), logits)
        return tape.gradient(loss, model.trainable_variables)

    assert gradients(held_out=0)[0] == 0
    for _ in range(20):
        model.trainable_variables[0].assign_sub(gradients(held_out=1)[0] / 2000)
    np.testing.assert_allclose(model(features), true_logits[:, 0], atol=0.01)
