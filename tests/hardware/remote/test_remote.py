"""The laptop and the desktop are two network namespaces. The desktop cannot see the run folder."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import TINY, assert_same_losses, checkpoints, read_until, results, wait_until


def start_worker(desktop, folder, *flags):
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
    if not (Path("/usr/sbin/sshd").exists() and shutil.which("ssh")):
        pytest.skip("OpenSSH's server and client are not installed")
    desktop, keys = hosts[1], tmp_path_factory.mktemp("ssh")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", keys / key], check=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    (keys / "sshd_config").write_text(
        f"ListenAddress {desktop.address}:2200\nHostKey {keys}/host\nPidFile none\n"
        f"AuthorizedKeysFile {keys}/user.pub\nStrictModes no\nUsePAM yes\n"
        f"SetEnv PYTHONPATH={os.environ['PYTHONPATH']} CUDA_VISIBLE_DEVICES=-1\n"
    )
    (keys / "config").write_text(
        f"Host desktop\nHostName {desktop.address}\nIdentityFile {keys}/user\n"
        f"UserKnownHostsFile {keys}/known\nStrictHostKeyChecking no\n"
    )
    (keys / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {keys}/config "$@"\n')
    (keys / "ssh").chmod(0o755)
    (keys / "runs").mkdir()
    sshd = desktop.start("/usr/sbin/sshd", "-De", "-f", keys / "sshd_config", hiding=keys / "runs")
    read_until(sshd.stderr, "Server listening")
    return keys / "runs", os.environ | {"PATH": f"{keys}:{os.environ['PATH']}"}


def test_over_ssh_nothing_outlives_the_client(hosts, ssh, reference):
    (laptop, desktop), (folder, environ) = hosts, ssh
    flags = ["--remote=ssh://root@desktop:2200", f"--remote_python={sys.executable}", "--noxla"]

    def assert_only_sshd_is_left():
        wait_until(lambda: not laptop.processes() and len(desktop.processes()) == 1, 20)

    finish(start_training(laptop, "shakespeare", folder, *flags, env=environ))
    assert_same_losses(folder, reference("shakespeare"))
    assert_only_sshd_is_left()
    # Ctrl-C goes to the whole process group, and the tunnel must last until the save.
    for kill, number, status in ((os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGKILL, -9)):
        longer = [*flags, "--train_steps=999999"]
        training = start_training(
            laptop, "shakespeare", folder, *longer, env=environ, process_group=0
        )
        read_until(training.stderr, "Weights on")
        kill(training.pid, number)
        finish(training, status)
        assert_only_sshd_is_left()
    assert "step-00000020" not in checkpoints(folder)[-1].name
