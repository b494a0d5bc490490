"""What an author tries first either works, or is told what does."""

import numpy as np
import pytest

from common import devices, tf
from common.nn import normal_noise
from tests.support.toys import X, regression, rows, toy


def test_noise_in_scoring_is_the_same_each_time_and_however_the_rows_are_divided():
    def noisy(x):
        return normal_noise(tf.shape(x)[0], 2)

    one = devices.connect(devices.DeviceSettings())
    three = devices.connect(devices.DeviceSettings(cpu_replicas=3, accumulate=2))
    drawn = one.predict(noisy, X)
    assert len(np.unique(drawn)) == drawn.size
    np.testing.assert_allclose(three.predict(noisy, X, rows=5), drawn, atol=1e-6)
    assert three.evaluate(noisy, X)["loss"] == pytest.approx(drawn.mean(), abs=1e-6)


def test_a_loop_that_never_steps_is_told_so_and_pictures_take_any_usual_shape(tmp_path, capsys):
    def train(settings, hardware, run):
        for _ in run.batches(rows, regression(hardware, settings)):
            if run.evaluation_due:
                shapes = [(8, 8), (8, 8, 3), (4, 8, 8, 1)]
                run.report({}, images={str(shape): np.zeros(shape) for shape in shapes})
                with pytest.raises(TypeError, match="a name"):
                    run.report({}, images=np.zeros((8, 8)))

    toy(train, tmp_path)()
    assert "Call `step(batch)`" in capsys.readouterr().err


def test_two_models_for_one_step_are_refused_with_the_way(tmp_path):
    def train(settings, hardware, run):
        step = regression(hardware, settings)
        hardware.train_step(abs, (step.model, step.model), step.optimizer)

    with pytest.raises(TypeError, match="layers of one"):
        toy(train, tmp_path)()
