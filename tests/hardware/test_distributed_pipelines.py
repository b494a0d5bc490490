"""A tf.data pipeline on a worker and on two hosts. Its last batch leaves one host with no row."""

import json
import os
import re

import numpy as np
import pytest

from tests.support import newest_values, python, read_until

pytestmark = pytest.mark.slow

RECIPE = """
from common import Recipe, RunSettings, tf
from tests.support.toys import X, Y, regression

def train(settings, hardware, run):
    step = regression(hardware, settings)
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(23, 1).batch(11)
    for batch in run.batches(dataset, step):
        step(batch)

Recipe(RunSettings, {"train": train}, name="toy").main()
"""


def test_it_trains_and_resumes_as_on_one_device(hosts, tmp_path):
    def command(folder, steps, *flags):
        return "-c", RECIPE, f"--model_dir={tmp_path / folder}", f"--train_steps={steps}", *flags

    def finish(*processes):
        logs = [process.communicate(timeout=180)[1] for process in processes]
        assert [process.returncode for process in processes] == [0] * len(logs), logs
        return logs[0]

    assert python(*command("here", 14)).returncode == 0

    cluster = {"worker": [f"{host.address}:2222" for host in hosts]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in (0, 1)]
    environs = [os.environ | {"TF_CONFIG": json.dumps(config)} for config in configs]
    finish(*(h.python(*command("moved", 7), env=e) for h, e in zip(hosts, environs, strict=True)))

    laptop, desktop = hosts
    flags = (f"--listen={desktop.address}", "--trust_network")
    worker = desktop.python("-m", "common.worker", *flags, hiding=tmp_path)
    remote = re.search(r"--remote=\S+", read_until(worker.stdout, "--remote="))[0]
    assert "from step 7" in finish(laptop.python(*command("moved", 14, remote)))

    expected = newest_values(tmp_path / "here")
    for name, value in newest_values(tmp_path / "moved").items():
        np.testing.assert_allclose(value, expected[name], atol=1e-5, err_msg=name)
