"""The laptop and the desktop are two network namespaces. The desktop cannot see the run folder."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support import TINY, assert_same_losses, checkpoints, read_until, results, wait_until
from tests.support.sshd import has_openssh, start_sshd
from tests.support.visitors import OTHER_USER, answering_grpc, listening_paths, listening_ports

OVER_SSH = ("--remote=ssh://root@desktop:2200", "--noxla")
KEY = "0123456789abcdef"

# Greets the worker as the given user, and prints its first reply.
GREET = """if True:
    import encodings.idna, os, socket, sys
    from common.hardware.remote import protocol
    os.setuid(int(sys.argv[1]))
    connection = socket.create_connection((sys.argv[2], 2222))
    connection.sendall(protocol.GREETING)
    print(protocol.receive(connection))
"""
# For each environment variable assignment, connects and prints a result or the refusal.
CONNECT = """if True:
    import os, sys
    from common import UserError, devices, tf
    for assignment in sys.argv[2:]:
        os.environ.update([assignment.split("=", 1)])
        try:
            hardware = devices.connect(devices.DeviceSettings(remote=sys.argv[1]))
        except UserError as error:
            print(repr(str(error)))
            continue
        with hardware.scope():
            print(tf.Variable(1.0).device)
        hardware.close()
"""


def start_worker(desktop, folder, *flags, **options):
    worker = desktop.python("-m", "common.worker", *flags, hiding=folder, **options)
    return worker, re.search(r"--remote=\S+", read_until(worker.stdout, "--remote="))[0]


def start_open_worker(desktop, folder):
    return start_worker(desktop, folder, f"--listen={desktop.address}", "--trust_network")


def start_training(laptop, name, folder, *flags, **options):
    flags = ["--precision=float32", *flags]  # As in the reference.
    flags = [*TINY[name], "--train_steps=20", f"--model_dir={folder}", *flags]
    return laptop.python("-m", f"recipes.{name}", *flags, **options)


def finish(process, status=0):
    _, errors = process.communicate(timeout=120)
    assert process.returncode == status, errors
    return errors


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
    worker, remote = start_open_worker(desktop, tmp_path)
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


@pytest.mark.slow
def test_through_one_forwarded_port_with_all_others_closed(hosts, tmp_path, reference):
    laptop, desktop = hosts
    start_worker(desktop, tmp_path)
    assert_closed(desktop, laptop)
    forwarded = f"{desktop.address}:9000"
    desktop.python("-m", "tools.relay", forwarded, "127.0.0.1:2222").stdout.readline()
    training = start_training(laptop, "shakespeare", tmp_path, f"--remote={forwarded}")
    read_until(training.stderr, "Training")
    assert_closed(laptop, desktop)
    for host in hosts:  # The test's forwarder runs as the owner, so it is left out.
        listeners = listening_ports(host) - {"9000"} | listening_paths(host)
        assert answering_grpc(host, OTHER_USER, "127.0.0.1", listeners) == []
    visitor = desktop.python("-c", GREET, OTHER_USER, "127.0.0.1")
    assert "refused" in visitor.communicate(timeout=60)[0]
    finish(training)
    assert_same_losses(tmp_path, reference("shakespeare"))


@pytest.mark.parametrize("how", ["killed", pytest.param("unplugged", marks=pytest.mark.slow)])
def test_a_lost_worker_ends_the_client_with_a_way_to_resume(hosts, tmp_path, recipe, how):
    laptop, desktop = hosts
    worker, remote = start_open_worker(desktop, tmp_path)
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
        "/no/such/socket": "make worker",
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


@pytest.mark.slow
def test_over_ssh_nothing_outlives_the_client(hosts, ssh, reference):
    (laptop, desktop), (folder, environ) = hosts, ssh
    flags = [*OVER_SSH, f"--remote_python={sys.executable}"]
    with (folder.parent / "config").open("a") as config:  # The second forwarding's port is taken.
        config.write("RemoteCommand tmux\nExitOnForwardFailure yes\n")
        config.write("LocalForward 6006 localhost:6006\nLocalForward 6006 localhost:6007\n")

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
@pytest.mark.slow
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
        listeners = listening_ports(host) - {"2200"} | listening_paths(host)
        assert answering_grpc(host, os.getuid(), "127.0.0.1", listeners)
        assert answering_grpc(host, OTHER_USER, "127.0.0.1", listeners) == []
    out, err = script.communicate("\n", timeout=60)
    assert out.startswith("2.0 /job:worker") and "other users" not in err


@pytest.mark.slow
def test_the_printed_tunnel_is_closed_to_the_laptops_other_users(hosts, ssh, tmp_path):
    (laptop, desktop), (_, environ) = hosts, ssh
    worker = desktop.python("-m", "common.worker")
    printed = read_until(worker.stdout, "--remote=~")
    tunnel, remote = re.search(r"ssh -fN (.*) \S+\n.*--remote=(\S+)", printed).groups()
    environ = environ | {"HOME": str(tmp_path)}
    forward = f"exec ssh -N -p 2200 {tunnel} -L 2222:127.0.0.1:2222 root@desktop"
    laptop.start("sh", "-c", forward, env=environ)
    wait_until(lambda: listening_paths(laptop) and listening_ports(laptop))
    assert os.stat(*listening_paths(laptop)).st_mode & 0o777 == 0o600

    config = 'TF_CONFIG={"cluster": {"worker": ["127.0.0.1:2222"]}}'  # Through the forwarded port.
    for arguments in ((remote, "TF_CONFIG="), ("", config)):
        out, err = laptop.python("-c", CONNECT, *arguments, env=environ).communicate(timeout=120)
        assert out.startswith("/job:worker/replica:0/task:0"), err
        read_until(worker.stderr, "Ready for the next client")


def test_listening_on_the_network_needs_a_key_or_trust(hosts):
    log = finish(hosts[1].python("-m", "common.worker", "--listen=0.0.0.0"), status=1)
    assert "--trust_network" in log and "RECIPES_NETWORK_KEY" in log


@pytest.mark.slow
def test_with_a_key_the_worker_admits_only_clients_that_have_it(hosts):
    laptop, desktop = hosts
    environ = os.environ | {"RECIPES_NETWORK_KEY": KEY}
    start_worker(desktop, None, "--listen=0.0.0.0", env=environ)
    attempts = (f"RECIPES_NETWORK_KEY={key}" for key in (KEY[::-1], KEY))
    out, err = laptop.python("-c", CONNECT, f"{desktop.address}:2222", *attempts).communicate()
    wrong, right = out.splitlines()
    assert "needs its key" in wrong and right.startswith("/job:worker"), err


@pytest.mark.slow
def test_where_the_port_cannot_be_closed_it_needs_trust_network(hosts):
    laptop, desktop = hosts
    _, remote = start_open_worker(desktop, None)
    client = f"""if True:
        import psutil, types
        from common import UserError, devices, tf
        from common.hardware.remote import private
        private.sys = types.SimpleNamespace(platform="darwin")
        try:
            devices.connect(devices.DeviceSettings(remote="{remote.partition("=")[2]}"))
        except UserError as error:
            print("--trust_network" in str(error), psutil.Process().net_connections())
        devices.setup(remote="{remote.partition("=")[2]}", trust_network=True)
        print(tf.Variable(1.0).device)
    """
    out, err = laptop.python("-c", client).communicate(timeout=120)
    assert out.startswith("True []\n/job:worker") and "open to the network" in err, err


@pytest.mark.slow
def test_a_worker_refuses_a_second_client_and_serves_the_first_again(hosts):
    laptop, desktop = hosts
    _, remote = start_open_worker(desktop, None)
    client = f"""if True:
        from common import UserError, devices, tf
        from common.hardware.remote import client
        address = "{remote.partition("=")[2]}"
        for _ in range(2):
            hardware = devices.connect(devices.DeviceSettings(remote=address))
            try:
                client.Connection(address)
            except UserError as refusal:
                print(refusal)
            with hardware.scope():
                weight = tf.Variable(1.0)
            print(float(weight.assign_add(1)), weight.device)
            del weight
            hardware.close()
    """
    out, err = laptop.python("-c", client).communicate(timeout=180)
    once = [f"{desktop.address}:2222 is serving {laptop.address}. Try again later."]
    assert out.splitlines() == 2 * [*once, "2.0 /job:worker/replica:0/task:0/device:CPU:0"], err
