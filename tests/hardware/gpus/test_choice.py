from dataclasses import replace

import pytest
from hypothesis import given, strategies as st

from common.hardware.gpus.choice import Request, choose
from common.hardware.gpus.grants import read_grant
from common.hardware.gpus.inventory import Gpu, Inventory

CVD = "CUDA_VISIBLE_DEVICES"
SLURM = {"SLURM_JOB_ID": "1"}
GRID = {"JOB_ID": "1", "SGE_ROOT": "/sge"}


def machine(*loads):
    gpus = (Gpu(i, f"GPU-{i}abc", "A", 100, load, load) for i, load in enumerate(loads))
    return Inventory(tuple(gpus), driver="580")


def chosen(inventory, environ=None, claimed=None, **request):
    choice = choose(Request(**request), inventory, read_grant(environ or {}), claimed or {})
    return [gpu.index for gpu in choice.gpus], choice.obstacle and choice.obstacle.kind


@pytest.mark.parametrize(
    ("environ", "asked", "expected"),
    [
        ({}, {}, ([2], None)),
        ({}, {"gpus": "0"}, ([], None)),
        ({}, {"gpus": "2"}, ([2, 3], None)),
        ({}, {"gpus": "all"}, ([2, 3, 0], "busy")),
        ({}, {"gpus": "all", "share": True}, ([2, 3, 0, 1], None)),
        ({}, {"ids": ("1", "GPU-0")}, ([1, 0], None)),
        ({}, {"ids": ("GPU-",)}, ([], "bad_id")),
        ({CVD: "0,1"}, {}, ([0], None)),
        ({CVD: "0"}, {"gpus": "2"}, ([0], "too_few")),
        ({CVD: "0,1"}, {"ids": ("2",)}, ([], "bad_id")),
        ({CVD: "0,9,2"}, {"gpus": "all"}, ([0], None)),
        ({CVD: "GPU-3a"}, {}, ([3], None)),
        ({CVD: ""}, {}, ([], "hidden")),
        ({CVD: "1"}, {}, ([], "busy")),
        (SLURM, {}, ([], "not_granted")),
        (SLURM | {CVD: "NoDevFiles"}, {}, ([], "not_granted")),
        (SLURM | {CVD: "0,1", "SLURM_JOB_GPUS": "2,3"}, {}, ([0, 1], None)),
        (GRID, {}, ([2], None)),
        (GRID | {"SGE_HGR_gpu": "0 3"}, {}, ([3, 0], None)),
        (GRID | {"SGE_HGR_gpu_card": "GPU1"}, {}, ([1], None)),
        (GRID | {"SGE_HGR_NVIDIA_GPUS": "0"}, {}, ([0], None)),
        (GRID | {"SGE_GPU": "3"}, {}, ([3], None)),
        (GRID | {CVD: "0"}, {}, ([0], None)),
        (GRID | {CVD: "0", "SGE_HGR_gpu": "0 3"}, {}, ([0], None)),
        (GRID | {"SGE_HGR_gpu": "1.000000"}, {}, ([2], None)),
        (GRID | {"SGE_HGR_gpu": "2.000000"}, {"gpus": "3"}, ([2, 3], "too_few")),
        ({"PBS_JOBID": "1", CVD: "GPU-0abc"}, {}, ([0], None)),
        ({"PBS_JOBID": "1"}, {}, ([], "not_granted")),
        ({"LSB_JOBID": "1", CVD: "3"}, {}, ([3], None)),
        ({"LSB_JOBID": "1"}, {}, ([], "not_granted")),
        ({"KUBERNETES_SERVICE_HOST": "x"}, {}, ([2, 3, 0, 1], None)),
    ],
)
def test_the_least_busy_gpus_inside_the_grant(environ, asked, expected):
    assert chosen(machine(30, 90, 0, 10), environ, **asked) == expected


def test_no_driver_is_the_first_cause():
    assert chosen(Inventory(), SLURM | {CVD: ""}) == ([], "no_driver")


def test_a_device_cgroup_renumbers_the_granted_gpu():
    assert chosen(machine(0), GRID | {"SGE_HGR_gpu": "5"}) == ([0], None)


@pytest.mark.parametrize(
    ("state", "usable"),
    [
        ({"compute_mode": 2}, False),
        ({"compute_mode": 3, "processes": 1}, False),
        ({"compute_mode": 3}, True),
        ({"memory_used": 20}, True),  # A desktop's display.
        ({"memory_used": 20, "processes": 1}, False),
    ],
)
def test_which_gpus_count_as_free(state, usable):
    gpu = replace(machine(0).gpus[0], **state)
    assert chosen(Inventory((gpu,), "580")) == (([0], None) if usable else ([], "busy"))


def test_shards_of_one_gpu_do_not_exclude_each_other():
    environ = SLURM | {CVD: "0", "SLURM_SHARDS_ON_NODE": "1"}
    assert chosen(machine(0), environ, {"GPU-0abc": "x"}) == ([0], None)


def test_an_index_among_unlike_gpus_is_not_guessed_into_a_uuid():
    inventory = Inventory((Gpu(0, "GPU-slow", "Slow"), Gpu(1, "GPU-fast", "Fast")), "580")

    def exported(environ):
        return [gpu.uuid for gpu in choose(Request(), inventory, read_grant(environ), {}).gpus]

    assert exported({CVD: "0"}) == ["0"]
    assert exported({CVD: "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}) == ["GPU-slow"]


@given(
    loads=st.lists(st.integers(0, 100), min_size=8, max_size=8),
    visible=st.lists(st.integers(0, 7), unique=True),
    claimed=st.sets(st.integers(0, 7)),
    wanted=st.integers(1, 8),
    scheduler=st.sampled_from([{}, SLURM, GRID]),
)
def test_a_choice_only_narrows_the_grant(loads, visible, claimed, wanted, scheduler):
    environ = scheduler | {CVD: ",".join(map(str, visible))}
    holders = {f"GPU-{i}abc": "x" for i in claimed}
    gpus, obstacle = chosen(machine(*loads), environ, holders, gpus=str(wanted))
    free = {i for i in set(visible) - claimed if scheduler or loads[i] <= 50}
    assert set(gpus) <= free
    assert len(set(gpus)) == len(gpus) == min(wanted, len(free))
    assert (obstacle is None) == (len(gpus) == wanted)
    assert all(loads[ours] <= loads[left] + 10 for ours in gpus for left in free - set(gpus))
