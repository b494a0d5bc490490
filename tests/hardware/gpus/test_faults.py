"""One sick GPU costs only that GPU. The real nvidia-ml-py, on a fake driver library."""

import pytest

from common.hardware.gpus import inventory
from common.hardware.gpus.acquire import announce
from common.hardware.gpus.choice import Request, choose
from common.hardware.gpus.grants import CVD, read_grant
from common.hardware.gpus.inventory import read_inventory
from tests.support import python

GRID = {"JOB_ID": "1", "SGE_ROOT": "/sge"}


def chosen(machine, environ, **request):
    choice = choose(Request(**request), machine, read_grant(environ), {})
    assert all(gpu.uuid == f"GPU-{gpu.index:08}-fake" for gpu in choice.gpus)
    return [gpu.index for gpu in choice.gpus], choice.obstacle and choice.obstacle.kind


@pytest.mark.parametrize("loads", ["90 badname badname", "90 badname 0"])
def test_a_gpu_with_an_unreadable_name_is_used_like_any_other(gpus, loads):
    gpus(loads)
    machine = read_inventory()
    assert chosen(machine, {}, gpus="2") == ([1, 2], None)
    assert chosen(machine, {CVD: "0,1"}) == ([1], None)


@pytest.mark.parametrize("fault", ["lost", "closed", "fallen", "mute", "baduuid", "fatal"])
def test_a_sick_gpu_is_named_and_left_out(gpus, capsys, fault):
    gpus(f"0 {fault} 0")
    machine = read_inventory()
    assert chosen(machine, {}, gpus="all") == ([0, 2], None)
    assert chosen(machine, {}, gpus="3") == ([0, 2], "lost")
    assert chosen(machine, {}, ids=("1", "2"), share=True) == ([2], "lost")
    assert chosen(machine, {CVD: "1,2"}) == ([2], None)
    assert chosen(machine, {CVD: "GPU-00000001,GPU-00000002"}) == ([2], None)
    assert chosen(machine, {CVD: "1"}) == ([], "lost")
    assert chosen(machine, {"SLURM_JOB_ID": "1", CVD: "1,2"}) == ([2], "lost")
    assert chosen(machine, GRID | {"SGE_HGR_gpu": "1 2"}) == ([2], "lost")  # Never GPU 0.
    for visible in ("1,2", "1"):
        announce(choose(Request(), machine, read_grant({CVD: visible}), {}), Request(), False)
        said = "GPU 1 is not accessible" if fault == "closed" else "GPU 1 is lost"
        assert capsys.readouterr().err.count(said) == 1


@pytest.mark.slow
def test_a_gpu_that_never_answers_is_left_out(gpus, monkeypatch):
    monkeypatch.setattr(inventory, "TIME_LIMIT", 10)
    gpus("stuck 0")
    assert chosen(read_inventory(), {}, gpus="all") == ([1], None)


def test_if_every_gpu_crashes_nvml_then_cuda_gets_its_chance(gpus):
    gpus("fatal fatal")
    choice = choose(Request(), read_inventory(), read_grant({}), {})
    assert [gpu.uuid for gpu in choice.gpus] == ["0"]


def test_the_doctor_names_a_lost_gpu(gpus):
    gpus("lost")
    assert "Fault   GPU 0 is lost" in python("-m", "common.devices").stdout
