import pytest

from common import UserError, keras
from common.base import host_memory, weight_memory


def test_a_model_that_cannot_be_trained_is_refused_while_it_is_small(monkeypatch):
    monkeypatch.setattr(host_memory, "available", lambda: 10 << 20)
    layers = [keras.layers.Dense(512, use_bias=False) for _ in range(100)]
    with pytest.raises(UserError, match="needs about 12 MiB"), weight_memory.checked():
        for layer in layers:
            layer.build((None, 512))
    assert sum(layer.built for layer in layers) == 3


def test_weights_that_are_announced_are_refused_only_in_training(monkeypatch):
    monkeypatch.setattr(host_memory, "available", lambda: 10 << 20)
    with pytest.raises(UserError, match="1,000,000 weights"), weight_memory.checked():
        weight_memory.expect(1_000_000)
    weight_memory.expect(1_000_000)
