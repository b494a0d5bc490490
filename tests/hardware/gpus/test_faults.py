"""One sick card costs only that card. The real nvidia-ml-py, on a fake driver library."""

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
    assert all(card.uuid == f"GPU-{card.index:08}-fake" for card in choice.cards)
    return [card.index for card in choice.cards], choice.obstacle and choice.obstacle.kind


@pytest.mark.parametrize("loads", ["90 badname badname", "90 badname 0"])
def test_a_card_with_an_unreadable_name_is_used_like_any_other(cards, loads):
    cards(loads)
    machine = read_inventory()
    assert chosen(machine, {}, gpus="2") == ([1, 2], None)
    assert chosen(machine, {CVD: "0,1"}) == ([1], None)


@pytest.mark.parametrize("fault", ["lost", "closed", "fallen", "mute", "baduuid", "fatal"])
def test_a_sick_card_is_named_and_left_out(cards, capsys, fault):
    cards(f"0 {fault} 0")
    machine = read_inventory()
    assert chosen(machine, {}, gpus="all") == ([0, 2], None)
    assert chosen(machine, {}, gpus="3") == ([0, 2], "lost")
    assert chosen(machine, {}, ids=("1", "2"), share=True) == ([2], "lost")
    assert chosen(machine, {CVD: "1,2"}) == ([2], None)
    assert chosen(machine, {CVD: "GPU-00000001,GPU-00000002"}) == ([2], None)
    assert chosen(machine, {CVD: "1"}) == ([], "lost")
    assert chosen(machine, {"SLURM_JOB_ID": "1", CVD: "1,2"}) == ([2], "lost")
    assert chosen(machine, GRID | {"SGE_HGR_gpu": "1 2"}) == ([2], "lost")  # Never card 0.
    for visible in ("1,2", "1"):
        announce(choose(Request(), machine, read_grant({CVD: visible}), {}), Request(), False)
        said = "GPU 1 is closed" if fault == "closed" else "GPU 1 is lost"
        assert capsys.readouterr().err.count(said) == 1


@pytest.mark.slow
def test_a_card_that_never_answers_is_left_out(cards, monkeypatch):
    monkeypatch.setattr(inventory, "PATIENCE", 10)
    cards("stuck 0")
    assert chosen(read_inventory(), {}, gpus="all") == ([1], None)


def test_if_every_card_crashes_nvml_then_cuda_gets_its_chance(cards):
    cards("fatal fatal")
    choice = choose(Request(), read_inventory(), read_grant({}), {})
    assert [card.uuid for card in choice.cards] == ["0"]


def test_the_doctor_names_a_lost_card(cards):
    cards("lost")
    assert "Fault   GPU 0 is lost" in python("-m", "common.devices").stdout
