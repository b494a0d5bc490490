import pytest

from common.training import estimator_probe


@pytest.mark.parametrize("is_training", [False, True])
def test_a_changed_model_is_advised_a_folder_that_is_not_in_use(tmp_path, is_training):
    (tmp_path / "run-2").mkdir()
    error = estimator_probe._changed(tmp_path / "run", is_training)
    assert f"--model_dir={tmp_path}/run-3" in str(error)
