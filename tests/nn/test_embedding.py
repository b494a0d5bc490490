import numpy as np
import pytest

from common import nn, tf

IDS = np.array([[0, 2, 1, 2]], np.int32)


@pytest.mark.parametrize("scale", [1, 8])
def test_vectors_start_at_unit_variance(scale):
    vectors = nn.Embedding(500, 64, scale)(np.arange(500))
    assert np.std(vectors) == pytest.approx(1, abs=0.03)


def test_a_recurrent_layer_that_multiplies_the_table_gives_the_same_result():
    embedding, lstm = nn.Embedding(3, 4), nn.Stack("lstm", 5, 1)

    def outputs_and_gradient(change):
        with tf.GradientTape() as tape:
            outputs, _ = lstm(change(embedding(IDS)))
        return outputs, tf.convert_to_tensor(tape.gradient(outputs, embedding.embeddings))

    direct, copied = outputs_and_gradient(lambda x: x), outputs_and_gradient(lambda x: x + 0)
    for ours, theirs in zip(direct, copied, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)

    function = tf.function(lambda ids: lstm(embedding(ids)), autograph=False)
    assert "OneHot" in {
        op.type for op in function.get_concrete_function(IDS).graph.get_operations()
    }


def test_a_tied_output_layer_has_no_kernel_of_its_own():
    embedding, layer = nn.Embedding(3, 4), nn.OutputLayer(3)
    layer.tie_weights(embedding)
    table = embedding.embeddings.numpy()
    np.testing.assert_allclose(layer(table[None])[0], table @ table.T, atol=1e-5)
    assert {weight.name for weight in layer.weights} == {"bias", "embeddings"}
