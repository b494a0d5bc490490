"""The laptop and the desktop are two network namespaces. The desktop cannot see the run folder."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support import TINY, assert_same_losses, checkpoints, read_until, results, wait_until
from tests.support.sshd import has_openssh, start_sshd

OVER_SSH = ("--remote=ssh://root@desktop:2200", "--noxla")


def start_worker(desktop, folder, *flags):
    if any(flag.startswith("--listen") for flag in flags):
        flags = (*flags, "--trust_network")
    worker = desktop.python("-m", "common.worker", *flags, hiding=folder)
    return worker, re.search(r"--remote=\S+", read_until(worker.stdout, "--remote="))[0]


def start_training(laptop, name, folder, *flags, **options):
    flags = ["--precision=float32", *flags]  # As in the reference.
    flags = [*TINY[name], "--train_steps=20", f"--model_dir={folder}", *flags]
    return laptop.python("-m", f"recipes.{name}", *flags, **options)


def finish(process, status=0):
    _, errors = process.communicate(timeout=120)
    assert process.returncode == status, errors
    return errors


def listening_ports(host):
    listing = host.start("ss", "-Hltn").communicate()[0]
    return {line.split()[3].rpartition(":")[2] for line in listing.splitlines()}


def assert_closed(target, prober):
    ports = listening_ports(target)
    assert ports
    probe = "import socket, sys\nfor port in sys.argv[2:]:"
    probe += " print(socket.socket().connect_ex((sys.argv[1], int(port))))"
    answers = prober.python("-c", probe, target.address, *ports).communicate()[0]
    assert answers.split() == ["111"] * len(ports)  # ECONNREFUSED


@pytest.mark.slow
def test_one_worker_serves_each_recipe_in_turn(hosts, tmp_path, reference, recipe):
    laptop, desktop = hosts
    worker, remote = start_worker(desktop, tmp_path, f"--listen={desktop.address}")
    for name in ("shakespeare", "chatbot", "census"):
        log = finish(start_training(laptop, name, tmp_path / name, remote, "--noxla"))
        assert "Weights on /job:worker/task:0/device:CPU:0; step on /job:worker" in log
        assert "the worker offers no GPU" in log
        assert results(tmp_path / name)["devices"] == [f"{desktop.address}:2222 CPU:0"]
        assert_same_losses(tmp_path / name, reference(name))
    here = recipe("shakespeare", "--mode=sample", f"--model_dir={tmp_path}/shakespeare")
    assert len(here.out) == 501
    worker.send_signal(signal.SIGINT)
    assert "can run code on this machine" in finish(worker)
    assert desktop.processes() == []


def test_through_one_forwarded_port_with_all_others_closed(hosts, tmp_path, reference):
    laptop, desktop = hosts
    start_worker(desktop, tmp_path)
    assert_closed(desktop, laptop)
    forwarded = f"{desktop.address}:9000"
    desktop.python("-m", "tools.relay", forwarded, "127.0.0.1:2222").stdout.readline()
    training = start_training(laptop, "shakespeare", tmp_path, f"--remote={forwarded}")
    read_until(training.stderr, "Training")
    assert_closed(laptop, desktop)
    finish(training)
    assert_same_losses(tmp_path, reference("shakespeare"))


@pytest.mark.parametrize("how", ["killed", pytest.param("unplugged", marks=pytest.mark.slow)])
def test_a_lost_worker_ends_the_client_with_a_way_to_resume(hosts, tmp_path, recipe, how):
    laptop, desktop = hosts
    worker, remote = start_worker(desktop, tmp_path, "--listen=" + desktop.address)
    training = start_training(laptop, "census", tmp_path, remote, "--train_steps=999999", "--noxla")
    wait_until(lambda: checkpoints(tmp_path))
    worker.kill() if how == "killed" else desktop.unplug()
    training.wait(60)
    log = finish(training, status=1)
    assert "Lost the worker" in log
    assert "resume with: " in log
    assert "Traceback" not in log
    steps = int(re.search(r"\d+", checkpoints(tmp_path)[-1].name)[0]) + 1
    recipe("census", *TINY["census"], f"--model_dir={tmp_path}", f"--train_steps={steps}")
    assert results(tmp_path)["step"] == steps


def test_what_is_not_a_usable_worker_is_named(hosts, tmp_path):
    laptop, desktop = hosts
    impostors = """if True:
        import json, socket, sys
        silent, http, old, busy = (socket.create_server((sys.argv[1], 9000 + i)) for i in range(4))
        print(flush=True)
        offer = dict(tensorflow="2.15.1", device="CPU:0", label="CPU", why_not_gpu="")
        answers = "HTTP/1.1 400 Bad Request", json.dumps(offer), '{"busy": "someone"}'
        held = []
        for server, answer in zip((http, old, busy), answers):
            held.append(server.accept()[0])
            held[-1].sendall(answer.encode() + b"\\n")
        silent.accept(), held[-1].recv(99), held[-1].recv(99)
    """
    desktop.python("-c", impostors, desktop.address).stdout.readline()
    cases = {
        f"{desktop.address}:2222": "nothing listens there",
        f"{desktop.address}:9000": "did not answer as a worker does",
        f"{desktop.address}:9001": "did not answer as a worker does",
        f"{desktop.address}:9002": "has TensorFlow 2.15.1",
        f"{desktop.address}:9003": "is serving someone",
        "no-such-host.invalid:2222": "host name is unknown",
        "no-port": "must be HOST:PORT",
    }
    client = """if True:
        import sys
        from common import devices
        from common.base import errors
        for address in sys.argv[1:]:
            try:
                devices.connect(devices.DeviceSettings(remote=address))
            except errors.UserError as error:
                print(repr(str(error)))
    """
    messages = laptop.python("-c", client, *cases).communicate(timeout=90)[0].splitlines()
    for message, expected in zip(messages, cases.values(), strict=True):
        assert expected in message


@pytest.fixture
def ssh(hosts, tmp_path_factory):
    """Runs OpenSSH on the desktop, and returns the laptop's environment for reaching it."""
    if not has_openssh():
        pytest.skip("OpenSSH's server and client are not installed")
    desktop, keys = hosts[1], tmp_path_factory.mktemp("ssh")
    (keys / "runs").mkdir()
    variables = f"SetEnv PYTHONPATH={os.environ['PYTHONPATH']} CUDA_VISIBLE_DEVICES=-1\n"
    start_sshd(desktop, keys, hiding=keys / "runs", server=variables)
    return keys / "runs", os.environ | {"PATH": f"{keys}:{os.environ['PATH']}"}


def test_over_ssh_nothing_outlives_the_client(hosts, ssh, reference):
    (laptop, desktop), (folder, environ) = hosts, ssh
    flags = [*OVER_SSH, f"--remote_python={sys.executable}"]

    def assert_only_sshd_is_left():
        wait_until(lambda: not laptop.processes() and len(desktop.processes()) == 1, 20)

    finish(start_training(laptop, "shakespeare", folder, *flags, env=environ))
    assert_same_losses(folder, reference("shakespeare"))
    assert_only_sshd_is_left()
    longer = [*flags, "--train_steps=999999"]
    training = start_training(laptop, "shakespeare", folder, *longer, env=environ)
    read_until(training.stderr, "Weights on")
    training.kill()
    finish(training, -signal.SIGKILL)
    assert_only_sshd_is_left()


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGHUP, marks=pytest.mark.slow)], ids=str
)
def test_the_tunnel_lasts_until_the_save(hosts, ssh, number):
    """Ctrl-C and a closed terminal reach the whole process group, and so ssh as well."""
    (laptop, desktop), (folder, environ) = hosts, ssh
    flags = [*OVER_SSH, f"--remote_python={sys.executable}", "--train_steps=999999"]
    training = start_training(laptop, "shakespeare", folder, *flags, env=environ, process_group=0)
    read_until(training.stderr, "Weights on")
    os.killpg(training.pid, number)
    saved = re.search(rf"Saved step (\d+) on {number.name}", finish(training, 128 + number))
    assert checkpoints(folder)[-1].name.startswith(f"step-{int(saved[1]):08d}")
    wait_until(lambda: not laptop.processes() and len(desktop.processes()) == 1, 20)


# Takes a user id, greets each address as gRPC does, and prints those that answer.
KNOCK = """if True:
    import contextlib, encodings.idna, os, socket, sys
    os.setuid(int(sys.argv[1]))
    for address in sys.argv[2:]:
        is_path = address.startswith("/")
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX if is_path else -1) as door:
            door.settimeout(20)
            door.connect(address if is_path else ("127.0.0.1", int(address)))
            door.sendall(b"PRI * HTTP/2.0\\r\\n\\r\\nSM\\r\\n\\r\\n" + b"\\0\\0\\0\\4" + bytes(5))
            if door.recv(1):
                print(address)
"""


@pytest.mark.slow
def test_over_ssh_a_second_account_reaches_neither_end(hosts, ssh, tmp_path):
    """A script also takes calls from the worker, so it opens all that there is to open."""
    (laptop, _), (_, environ) = hosts, ssh
    python = tmp_path / "python"  # With none of root's powers.
    python.write_text(f'#!/bin/sh\nexec setpriv --bounding-set=-all {sys.executable} "$@"\n')
    python.chmod(0o755)
    (tmp_path / "script.py").write_text(
        "import tensorflow as tf\nweight = tf.Variable(1.0)\n"
        "input('connected\\n')\nprint(float(weight.assign_add(1)), weight.device)"
    )
    launch = ("-m", "common.launch", *OVER_SSH, f"--remote_python={python}", tmp_path / "script.py")
    script = laptop.start(python, *launch, env=environ, stdin=subprocess.PIPE)
    read_until(script.stdout, "connected")

    for host in hosts:
        sockets = host.start("ss", "-Hlx").communicate()[0].split()
        doors = [*listening_ports(host) - {"2200"}, *(w for w in sockets if w.startswith("/"))]
        owner, stranger = (host.python("-c", KNOCK, uid, *doors) for uid in (os.getuid(), 54321))
        assert owner.communicate()[0].split()
        assert stranger.communicate() == ("", "")
    out, err = script.communicate("\n", timeout=60)
    assert out.startswith("2.0 /job:worker") and "other users" not in err


@pytest.mark.slow
def test_where_the_port_cannot_be_closed_the_start_says_so(hosts):
    laptop, desktop = hosts
    _, remote = start_worker(desktop, None, f"--listen={desktop.address}")
    client = f"""if True:
        import sys, types
        from common import devices
        from common.hardware.remote import private
        private.sys = types.SimpleNamespace(platform="darwin")
        devices.setup(remote="{remote.partition("=")[2]}")
    """
    log = finish(laptop.python("-c", client))
    assert "can reach TensorFlow's port" in log and "use --run_on, which opens no port" in log


@pytest.mark.slow
def test_a_worker_refuses_a_second_client_and_serves_the_first_again(hosts):
    laptop, desktop = hosts
    _, remote = start_worker(desktop, None, f"--listen={desktop.address}")
    client = f"""if True:
        from common import UserError, devices, tf
        from common.hardware.remote import client
        address = "{remote.partition("=")[2]}"
        for _ in range(2):
            hardware = devices.connect(devices.DeviceSettings(remote=address))
            try:
                client.Connection(address, "it")
            except UserError as refusal:
                print(refusal)
            with hardware.scope():
                weight = tf.Variable(1.0)
            print(float(weight.assign_add(1)), weight.device)
            del weight
            hardware.close()
    """
    out, err = laptop.python("-c", client).communicate(timeout=180)
    once = [f"it is serving {laptop.address}. Try again later."]
    assert out.splitlines() == 2 * [*once, "2.0 /job:worker/replica:0/task:0/device:CPU:0"], err
