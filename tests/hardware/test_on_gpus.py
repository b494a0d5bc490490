"""TensorFlow's GPU path on the stand-in for CUDA: where a step runs, and what it asks of a GPU."""

import json
import re

import numpy as np
import pytest

from tests.support import TINY, python, tiny_bert

COUNT = ("-m", "tests.support.standin.count")
# With each recipe's defaults: kernel launches and copies to the host at most, and calls of cuDNN.
LIMITS = {"shakespeare": (100, 0, 1), "census": (45, 0, 0), "chatbot": (250, 2, 2)}
LIMITS |= {"classify head": (22, 0, 0), "classify full": (110, 0, 0)}  # With the tiny BERT.


def count(environ, name, *flags):
    done = python(*COUNT, name, "--nodownload_if_missing", *flags, env=environ, timeout=400)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def assert_within_limits_on_one_gpu(name, counts, log):
    launches, copies, cudnn = LIMITS[name]
    assert "Weights on GPU:0; step on GPU:0;" in log
    assert 0 < counts["launches"][0] <= launches
    assert counts["copies_to_host"][0] <= copies
    assert counts["cudnn_rnn"] == [cudnn]


@pytest.mark.parametrize("name", ["census", pytest.param("shakespeare", marks=pytest.mark.slow)])
def test_what_a_step_asks_of_one_gpu(on_standin, name):
    assert_within_limits_on_one_gpu(name, *count(on_standin, name))


@pytest.mark.slow
def test_the_chatbot_keeps_its_limits_with_batches_of_several_shapes(on_standin, tmp_path):
    random, words = np.random.default_rng(0), ["yes", "no", "you", "we", "go", "now", "and", "so"]
    pairs = ((random.choice(words, 6), random.choice(words, size)) for size in [3, 9] * 2500)
    path = tmp_path / "pairs.tsv"
    path.write_text("".join(f"{' '.join(prompt)}\t{' '.join(reply)}\n" for prompt, reply in pairs))
    counts, log = count(on_standin, "chatbot", f"--data={path}")
    assert counts["shapes"] > 1
    assert_within_limits_on_one_gpu("chatbot", counts, log)


@pytest.mark.slow
@pytest.mark.parametrize("tuning", ["head", "full"])
def test_what_the_classifier_asks_of_one_gpu(on_standin, tmp_path, tuning):
    counts, log = count(on_standin, "classify", *tiny_bert.flags(tmp_path), f"--tuning={tuning}")
    assert_within_limits_on_one_gpu(f"classify {tuning}", counts, log)


def assert_shared_by_two_gpus(name, counts, log):
    assert "Weights on GPU:0, GPU:1; step on GPU:0 and its mirrors" in log
    assert min(counts["launches"]) > max(counts["launches"]) / 2
    assert counts["cudnn_rnn"] == [LIMITS[name][2]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shakespeare", "chatbot"])
def test_two_gpus_share_a_step_and_reduce_by_nccl(on_standin, name):
    counts, log = count(on_standin, name, "--gpus=2")
    assert_shared_by_two_gpus(name, counts, log)
    assert max(counts["copies_to_host"]) <= LIMITS[name][1]
    assert min(counts["nccl"]) > 0


@pytest.mark.slow
def test_mig_slices_of_a_gpu_newer_than_the_build_get_a_warning_and_no_nccl(on_standin):
    environ = on_standin | {"FAKE_GPUS": "mig", "FAKE_CUDA_CC": "120"}
    counts, log = count(environ, "census", *TINY["census"], "--gpus=2", "--noxla")
    assert_shared_by_two_gpus("census", counts, log)
    assert counts["nccl"] == [0, 0]
    assert re.search(r"Warning: GPU 0 \(compute capability 12.0\) is newer .* 30 minutes", log)


@pytest.mark.slow
def test_two_hosts_reduce_by_nccl(on_standin, hosts):
    cluster = {"worker": [f"{host.address}:2222" for host in hosts]}
    processes = []
    for index, host in enumerate(hosts):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        flags = [*TINY["census"], "--noxla", f"--gpu_ids={index}", "--trust_network"]
        environ = on_standin | {"TF_CONFIG": config}
        processes.append(host.python(*COUNT, "census", *flags, env=environ))
    outcomes = [process.communicate(timeout=400) for process in processes]
    counted = [json.loads(out) for out, _ in outcomes if out]  # One's exit may cut the other short.
    assert counted, outcomes
    assert all(counts["nccl"][0] > 0 for counts in counted)
