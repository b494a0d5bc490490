import pytest

from common.hardware.step import TrainStep


@pytest.fixture
def during_step(monkeypatch):
    """`during_step(7, action)` calls `action(step)` once, in the seventh step from now."""

    def arrange(number, action):
        real, calls = TrainStep.__call__, iter(range(1, 10**6))

        def call(step, batch):
            if next(calls) == number:
                action(step)
            real(step, batch)

        monkeypatch.setattr(TrainStep, "__call__", call)

    return arrange
