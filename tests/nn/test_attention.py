import numpy as np
import pytest

from common import keras, nn, tf
from recipes.chatbot import LuongAttention

LAYERS = {
    "luong": LuongAttention,
    "dot": keras.layers.Attention,
    "additive": keras.layers.AdditiveAttention,
    "multi_head": lambda: keras.layers.MultiHeadAttention(2, 3),
    "grouped": lambda: keras.layers.GroupQueryAttention(3, 4, 2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_no_attention_layer_sees_the_padding(name):
    random, layer = np.random.default_rng(0), LAYERS[name]()
    query, memory = (tf.constant(random.normal(size=(1, n, 4)), tf.float32) for n in (2, 5))
    mask = tf.constant([[True, True, True, False, False]])
    context, weights = nn.attend(layer, query, memory, mask)
    unpadded, _ = nn.attend(layer, query, memory[:, :3], mask[:, :3])
    np.testing.assert_allclose(context, unpadded, atol=1e-5)
    np.testing.assert_allclose(np.sum(weights[..., :3], axis=-1), 1, atol=1e-5)
