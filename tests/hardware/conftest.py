import importlib.util
import os
import shutil

import pytest

from common.base.backend import tf
from tests.support import standin


@pytest.fixture(scope="session")
def standin_variables(tmp_path_factory):
    if not (tf.test.is_built_with_cuda() and shutil.which("cc")):
        pytest.skip("the stand-in for CUDA needs a CUDA build of TensorFlow and a C compiler")
    if importlib.util.find_spec("nvidia.cudnn"):
        pytest.skip("TensorFlow would load the real CUDA libraries; run `make verify-gpu`")
    return standin.build(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def on_standin(standin_variables, private_folders):
    """The environment of a process that finds two idle stand-in cards."""
    environ = os.environ | standin_variables
    del environ["CUDA_VISIBLE_DEVICES"]
    return environ
