"""--submit on Debian's real schedulers, from the login node and through --run_on."""

import json
import re
import shutil
import signal

import pytest

from tests.support import ROOT, TINY, read_until, results, wait_until
from tests.support.desk import Desk

pytestmark = pytest.mark.cluster
SCHEDULERS = ["slurm", "grid_engine"]

# It saves on a warning, as a recipe does, and finishes on its second start.
RESUMES = """
    def save(number, frame):
        Path("saved").write_text("step 5")
        sys.exit(128 + number)

    if Path("saved").exists():
        Path("result").write_text(Path("saved").read_text() + Path("config.txt").read_text())
    else:
        signal.signal(signal.SIGTERM, save)
        signal.signal(signal.SIGUSR2, save)
        wait_for("ever")
"""
READS_AND_WRITES = """\
import shutil, sys
from pathlib import Path

shutil.rmtree("out")
inputs = ("conf/a.yaml", sys.argv[1], "../near/x.txt", "log.txt", "images/299", "big.bin")
print("".join(Path(name).read_text()[0] for name in inputs))
for folder in (".", "out", "images", "../near", "made", sys.argv[2]):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "new").write_text("x")
with open("log.txt", "a") as log:
    log.write("!")
Path("temporary").write_text("retrained")
Path("temporary").replace("model.bin")
"""
KERAS_SCRIPT = """\
import argparse
import keras
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--epochs", type=int, default=2)
flags = parser.parse_args()
x = np.linspace(0, 1, 64)[:, None]
model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(flags.lr), "mse")
model.fit(x, 2 * x, epochs=flags.epochs, validation_split=0.25, verbose=2)
model.save(f"model-{flags.lr}.keras")
"""


@pytest.fixture
def cluster(node, hosts, tmp_path_factory):
    """Returns a desk whose desktop is the login node. Without ssh, the user is on that node."""

    def boot(scheduler, over_ssh=False):
        login = node(scheduler)
        desk = Desk((hosts[0] if over_ssh else login, login), tmp_path_factory.mktemp("desk"))
        if over_ssh:
            desk.serve()
        else:
            desk.flags, desk.environ["HOME"] = [], str(desk.home)
        desk.flags.append("--submit")
        return desk

    return boot


def job_id(desk):
    return re.search(r"job (\d+)", json.loads(desk.jobs("list", "--json")[0])[-1]["scheduler"])[1]


def preempt(desk, scheduler):
    if scheduler == "slurm":
        desk.desktop.run("sbatch", "-p", "urgent", "-c2", "-o", "/dev/null", "--wrap=true")
    else:
        desk.desktop.run("qmod", "-rj", job_id(desk))


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("over_ssh", [False, True])
def test_a_job_waits_for_its_gpu_with_its_own_files_and_can_be_stopped(
    cluster, scheduler, over_ssh
):
    desk = cluster(scheduler, over_ssh)
    desk.write({"config.txt": "first"})
    desk.script("""
        try:
            wait_for(os.environ["WHO"])
        finally:
            Path(os.environ["WHO"] + ".out").write_text(Path("config.txt").read_text())
        sys.exit(3)
    """)
    for name, gpus in (("a", "auto"), ("b", 1), ("c", 1)):
        flags = (f"--job_name={name}", f"--env=WHO={name}", f"--model_dir=runs/{name}")
        desk.run(*flags, f"--gpus={gpus}", "--send=config.txt", "--detach")
    desk.write({"config.txt": "edited"})
    wait_until(lambda: "waiting for a" in desk.jobs("logs", "a")[0])
    assert desk.states() == {"a": "running", "b": "queued", "c": "queued"}  # There is one GPU.

    desk.jobs("stop", "c")
    desk.jobs("stop", "a")
    desk.release("b")
    assert desk.jobs("attach", "b", status=3)[0] == "waiting for b\n"
    assert desk.read("a.out") == desk.read("b.out") == "first" and len(desk.starts) == 2
    assert desk.states() == {"a": "stopped", "b": "failed", "c": "stopped"}
    assert "The command was" in desk.run("--submit_options=--typo", "--send=", status=1)[1]


@pytest.mark.parametrize(
    ("scheduler", "limit"), [("slurm", "--time=1"), ("grid_engine", "-l h_rt=0:0:40")]
)
def test_a_job_is_queued_again_at_its_time_limit_with_nobody_attached(cluster, scheduler, limit):
    desk = cluster(scheduler)
    desk.write({"config.txt": ""})
    desk.script(RESUMES)
    desk.run(f"--submit_options={limit}", "--detach")
    wait_until((desk.project / "result").exists, 300)
    assert desk.read("result") == "step 5" and len(desk.starts) == 2
    assert "reached its time limit" in desk.jobs("attach", "job-1")[1]


@pytest.mark.parametrize(
    ("scheduler", "policy"),
    [
        ("slurm", "PreemptMode=REQUEUE"),
        ("slurm", "PreemptMode=CANCEL GraceTime=60"),
        ("grid_engine", ""),
    ],
)
def test_a_preempted_job_resumes_with_the_files_that_it_had(cluster, scheduler, policy):
    desk = cluster(scheduler, over_ssh=True)
    if policy:
        desk.desktop.run("scontrol", "update", "PartitionName=all", *policy.split())
    desk.write({"config.txt": ", first"})
    desk.script(RESUMES)
    process = desk.start("--send=config.txt")
    read_until(process.stdout, "waiting")
    desk.write({"config.txt": ", edited"})
    preempt(desk, scheduler)
    desk.finish(process)
    assert desk.read("result") == "step 5, first" and len(desk.starts) == 2


@pytest.mark.parametrize(("scheduler", "cancel"), [("slurm", "scancel"), ("grid_engine", "qdel")])
def test_a_job_that_the_scheduler_cancels_saves_and_stays_ended(cluster, scheduler, cancel):
    desk = cluster(scheduler)
    desk.script(RESUMES)
    process = desk.start()
    read_until(process.stdout, "waiting")
    desk.desktop.run(cancel, job_id(desk))
    assert "To start it again" in desk.finish(process, 1)[1]
    assert desk.read("saved") == "step 5" and len(desk.starts) == 1


@pytest.mark.parametrize(("scheduler", "over_ssh"), [("slurm", False), ("grid_engine", True)])
def test_a_preempted_recipe_resumes_even_with_clean(cluster, scheduler, over_ssh):
    desk = cluster(scheduler, over_ssh)
    shutil.copy(ROOT / "recipes/census.py", desk.project)
    flags = (*TINY["census"], "--noxla", "--train_steps=99999999", "--clean", "--gpus=0")
    desk.finish(desk.python("census.py", *flags, *desk.flags, "--detach"))
    process = desk.python("-m", "common.jobs", "attach", "census-1")
    read_until(process.stderr, "Weights on")
    preempt(desk, scheduler)
    step = re.findall(r"Saved step (\d+)", read_until(process.stderr, "To resume"))[-1]
    assert f"from step {step}." in read_until(process.stderr, "Weights on")
    desk.jobs("stop", "census-1")
    desk.finish(process, 128 + signal.SIGINT)
    assert not list(desk.project.glob("runs/*.from-*"))
    assert max(desk.project.glob("runs/census/checkpoints/step-*")).name > f"step-{step:0>8}"


def test_a_preempted_script_resumes_its_fit(cluster):
    desk = cluster("slurm")
    desk.write({"train.py": KERAS_SCRIPT})
    process = desk.python("-m", "common.launch", *desk.flags, "train.py", "--epochs=999999")
    read_until(process.stdout, "Epoch 5/")
    preempt(desk, "slurm")
    read_until(process.stderr, "To resume")
    wait_until(lambda: "Resuming" in desk.jobs("logs", "train-1")[0], 240)
    desk.jobs("stop", "train-1")
    assert desk.jobs("logs", "train-1")[0].count("Epoch 1/") == 1


@pytest.mark.parametrize(("scheduler", "over_ssh"), [("slurm", True), ("grid_engine", False)])
def test_a_sweep_of_a_script_is_one_job(cluster, scheduler, over_ssh):
    desk = cluster(scheduler, over_ssh)
    desk.write({"train.py": KERAS_SCRIPT})
    sweep = ("-m", "common.sweep", *desk.flags, "--gpus=0", "train.py", "--lr=0.1", "--lr=0.2")
    out, _ = desk.finish(desk.python(*sweep))
    assert len(out.splitlines()) == 3 and desk.states() == {"train-1": "finished"}
    assert len(list(desk.project.glob("model-*.keras"))) == 2
    assert all(map(results, desk.project.glob("runs/train-sweep/lr=*/")))


def test_a_job_from_the_login_node_reads_and_writes_where_the_command_would(cluster):
    desk = cluster("slurm")
    desk.write({"src/__init__.py": "", "conf/a.yaml": "a", "../near/x.txt": "b", "log.txt": "c"})
    desk.write({f"images/{i}": "d" for i in range(300)} | {"big.bin": "e" * 2_000_000})
    desk.write({"src/train.py": READS_AND_WRITES, "model.bin": "e" * 2_000_000})
    (desk.project / "out").mkdir()
    far = desk.home / "far away"
    launch = ("-m", "common.launch", *desk.flags, "-m", "src.train", "../near/x.txt", far)
    out, _ = desk.finish(desk.python(*launch))
    assert out == "abbcde\n" and desk.read("log.txt") == "c!"
    assert desk.read("model.bin") == "retrained"
    assert (far / "new").exists() and all(p.is_symlink() for p in desk.home.rglob("big.bin"))
    for name in ("new", "out/new", "images/new", "../near/new", "made/new"):
        assert desk.read(name) == "x"
    assert results(desk.project / "runs/train")["finished"]
