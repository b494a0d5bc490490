import json

import pytest

from common.base.errors import UserError
from common.hardware.membership import Membership, read_membership, remote_address

TWO = {"worker": ["a:1", "b:2"]}


def test_the_chief_comes_first():
    config = {"cluster": {**TWO, "chief": ["c:3"]}, "task": {"type": "worker", "index": 1}}
    assert read_membership({"TF_CONFIG": json.dumps(config)}) == Membership(
        ("c:3", "a:1", "b:2"), 2
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{'cluster': 1}", "not JSON"),
        ([], "must map each job"),
        ({"cluster": {"worker": "a:1"}}, "must map each job"),
        ({"cluster": {"worker": ["a", "b:2"]}}, "'a' is not a HOST:PORT"),
        ({"cluster": {"worker": ["a:1", "a:1"]}}, "twice"),
        ({"cluster": {**TWO, "ps": ["p:1"]}}, 'not "ps"'),
        ({"cluster": TWO, "task": {"type": "worker", "index": 2}}, "not in"),
        ({"cluster": TWO}, 'no "task"'),
    ],
)
def test_a_tf_config_that_cannot_work_says_why(config, message):
    with pytest.raises(UserError, match=message):
        read_membership({"TF_CONFIG": config if isinstance(config, str) else json.dumps(config)})


def test_a_slurm_step_with_several_tasks_is_a_cluster():
    step = {"JOB_ID": "750", "STEP_NODELIST": "n[09-10]", "STEP_TASKS_PER_NODE": "2,1"}
    step |= {"STEP_NUM_TASKS": "3", "NODEID": "1", "LOCALID": "0"}
    environ = {f"SLURM_{name}": value for name, value in step.items()}
    assert read_membership(environ) == Membership(("n09:20000", "n09:20001", "n10:20000"), 2)
    assert read_membership(environ | {"SLURM_STEP_NUM_TASKS": "1"}) is None


@pytest.mark.parametrize(
    ("config", "address"),
    [
        ({"cluster": {"worker": ["gpu:1"]}, "task": {"type": "worker", "index": 0}}, "gpu:1"),
        ({"cluster": {"worker": ["gpu:1"]}, "task": {"type": "chief", "index": 0}}, "gpu:1"),
        ({"cluster": {"worker": ["grpc://gpu:1"], "ps": []}}, "gpu:1"),
        ({"cluster": {"worker": {"0": "[::1]:1"}}}, "[::1]:1"),
        ({"cluster": {"chief": ["here:1"]}, "task": {"type": "chief", "index": 0}}, None),
    ],
)
def test_one_task_is_no_cluster_and_one_worker_means_compute_there(config, address):
    environ = {"TF_CONFIG": json.dumps(config)}
    assert (remote_address(environ), read_membership(environ)) == (address, None)


@pytest.mark.parametrize("text", ["", "{", "[]", '{"cluster": 1}', json.dumps({"cluster": TWO})])
def test_any_other_tf_config_names_no_remote_worker(text):
    assert remote_address({"TF_CONFIG": text}) is None
