"""Two hosts in two network namespaces. The second cannot see the chief's run folder."""

import json
import os
import signal

import pytest

from tests.support import TINY, assert_same_losses, checkpoints, read_until, results, wait_until
from tests.support.visitors import OTHER_USER, answering_grpc, listening_paths, listening_ports


def start(hosts, index, name, folder, *flags, **variables):
    config = {"cluster": {"worker": [f"{host.address}:2222" for host in hosts]}}
    config["task"] = {"type": "worker", "index": index}
    flags = ["--precision=float32", "--noxla", *flags]  # As in the reference.
    flags = [*TINY[name], "--train_steps=20", f"--model_dir={folder}", *flags]
    environ = os.environ | {"TF_CONFIG": json.dumps(config)} | variables
    hiding = folder if index else None
    return hosts[index].python("-m", f"recipes.{name}", *flags, env=environ, hiding=hiding)


def finish(processes, status=0):
    logs = [process.communicate(timeout=120) for process in processes]
    assert [process.returncode for process in processes] == [status] * len(logs), logs
    return logs


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shakespeare", "chatbot", "census"])
def test_two_hosts_train_as_one_does(hosts, tmp_path, reference, recipe, name):
    _, (second_out, _) = finish([start(hosts, i, name, tmp_path, "--xla") for i in (0, 1)])
    assert second_out == ""
    assert results(tmp_path)["devices"] == [f"{host.address}:2222 CPU:0" for host in hosts]
    assert_same_losses(tmp_path, reference(name))
    here = recipe(name, "--mode=eval", f"--model_dir={tmp_path}").json
    assert here["loss"] == pytest.approx(results(tmp_path)["test"]["loss"], abs=1e-5)


@pytest.mark.slow
def test_hosts_that_differ_in_a_flag_name_it_and_train_nothing(hosts, tmp_path):
    rates = [start(hosts, i, "template", tmp_path, f"--learning_rate=0.{i + 1}") for i in (0, 1)]
    for _, log in finish(rates, status=1):
        assert "differ in --learning_rate: 0.1 on host 1, 0.2 on host 2" in log
    assert not checkpoints(tmp_path)


def test_a_peer_that_never_comes_is_named(hosts, tmp_path):
    ((_, log),) = finish([start(hosts, 0, "census", tmp_path, "--peer_wait=2")], status=1)
    assert f"{hosts[1].address}:2222 did not join" in log


def assert_only_the_job_gets_in(hosts):
    for host, other in (hosts, hosts[::-1]):
        ports, paths = listening_ports(host), listening_paths(host)
        assert answering_grpc(host, os.getuid(), "127.0.0.1", paths)  # The probe itself works.
        assert answering_grpc(other, os.getuid(), host.address, ports) == []
        assert answering_grpc(host, os.getuid(), "127.0.0.1", ports) == []
        assert answering_grpc(host, OTHER_USER, "127.0.0.1", ports | paths) == []


@pytest.mark.slow
def test_hosts_with_different_keys_say_so_and_train_with_trust_network(hosts, tmp_path):
    def both(*flags):
        keys = [{"RECIPES_NETWORK_KEY": letter * 16} for letter in "ab"]
        return [start(hosts, i, "template", tmp_path, *flags, **keys[i]) for i in (0, 1)]

    for _, log in finish(both(), status=1):
        assert "another network key" in log and "--trust_network" in log
    finish(both("--trust_network"))
    assert len(results(tmp_path)["devices"]) == 2


@pytest.mark.slow
def test_strangers_stay_out_a_dead_peer_is_named_and_the_run_resumes(hosts, tmp_path):
    endless = ("census", tmp_path, "--train_steps=999999")
    chief, second = (start(hosts, i, *endless) for i in (0, 1))
    wait_until(lambda: checkpoints(tmp_path))
    assert_only_the_job_gets_in(hosts)
    second.kill()
    ((_, log),) = finish([chief], status=1)
    assert f"Lost {hosts[1].address}:2222" in log

    before = checkpoints(tmp_path)[-1]
    chief, second = (start(hosts, i, *endless) for i in (0, 1))
    assert "Resuming" in read_until(second.stderr, "Weights on")
    second.send_signal(signal.SIGTERM)  # A signal to either host saves and stops both.
    finish([chief, second], status=143)
    assert checkpoints(tmp_path)[-1] > before
