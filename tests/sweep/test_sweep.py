import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from common.base.errors import UserError
from common.base.settings.run import RunSettings
from common.sweep import grid
from tests.hardware.gpus.conftest import fake_library, gpus, launch  # noqa: F401
from tests.support import TINY, python, read_until, results, wait_until

# It has a recipe's flags, claims and results.json, and no TensorFlow. Its loss is its rate.
LIGHT_RECIPE = """\
import json, os, sys, time
from pathlib import Path
from common import RunSettings
from common.base import errors, flags
from common.hardware.gpus import acquire

if __name__ == "__main__":
    with errors.reported():
        settings = RunSettings(**flags.parse(RunSettings, sys.argv, ""))
        taken = [gpu.index for gpu in acquire.acquire(settings.request).gpus]
        run, rate = Path(settings.model_dir), settings.learning_rate
        run.mkdir(exist_ok=True)
        (run / "run.json").write_text("{}")
        with open("starts", "a") as starts:
            print(json.dumps([settings.seed, rate, taken, settings.clean]), file=starts)
        print("started")
        while Path(f"hold-{settings.seed}").exists():
            time.sleep(0.02)
        scores = {"validation": {"loss": rate}, "test": {"loss": 7 - rate}}
        (run / "results.json").write_text(json.dumps({"finished": True, **scores}))
"""
SWEEP = ("-m", "common.sweep", "light.py", "--model_dir=out")


@pytest.fixture
def light(tmp_path, monkeypatch):
    """Returns the runs that have started so far, as [seed, rate, GPUs, clean]."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "light.py").write_text(LIGHT_RECIPE)
    (tmp_path / "starts").touch()
    return lambda: [json.loads(line) for line in (tmp_path / "starts").read_text().splitlines()]


@pytest.fixture
def start():
    started = []

    def start(*flags):
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, *SWEEP, *flags]
        started.append(subprocess.Popen(command, text=True, process_group=0, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def table(text):
    header, *rows = (line.split() for line in text.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def trials(*words):
    return grid.trials(grid.read(RunSettings, words), {})


def test_every_spelling_of_a_flag_joins_its_axis():
    found = trials("-bs", "8", "--batch_size=16", "--xla", "--noxla", "--seed=1", "--seed=01")
    assert [trial.name for trial in found] == [
        f"batch_size={size},xla={xla}" for size in (8, 16) for xla in ("true", "false")
    ]
    assert found[1].flags == {"batch_size": 8, "xla": False, "seed": 1}


def test_a_repeatable_flag_is_no_axis():
    (trial,) = trials("--send=a", "--send=b")
    assert trial.flags == {"send": ("a", "b")}


def test_any_value_gets_a_folder_of_its_own_directly_under_the_sweep():
    values = ["a/b", "a_b", "A_b", "../..", "", "é", "è", "x" * 300, "x" * 301]
    names = {trial.name.lower() for trial in trials(*(f"--data={value}" for value in values))}
    assert len(names) == len(values)
    assert not any("/" in name or len(name) > 200 for name in names)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--learning_rat=1"], "Did you mean: learning_rate"),
        (["--seed=1,2"], "--seed=1 --seed=2"),
        (["--seed", "1", "2"], "once for each"),
        ([f"--{name}={i}" for name in ("seed", "batch_size") for i in range(40)], "1,600 runs"),
    ],
)
def test_a_mistake_is_refused_before_any_run(words, message):
    with pytest.raises(UserError, match=message):
        trials(*words)


def test_a_failed_run_stops_no_other_and_the_rest_rank_by_validation(light):
    Path("rows.csv").touch(0o600)
    rates = [f"--learning_rate={rate}" for rate in (0.3, -1, 0.1)]
    done = python(*SWEEP, *rates, "--data=rows.csv")
    assert not any(path.stat().st_mode & 0o077 for path in [Path("out"), *Path("out").rglob("*")])
    assert done.returncode == 1 and "--learning_rate=-1.0 must be" in done.stderr
    rows = [(r["rank"], r["learning_rate"], r["val_loss"], r["state"]) for r in table(done.stdout)]
    assert rows == [
        ("1", "0.1", "0.1000", "finished"),
        ("2", "0.3", "0.3000", "finished"),
        ("-", "-1.0", "-", "failed"),
    ]
    done = python(*SWEEP, rates[0], rates[2], "--learning_rate=0.2", "--data=rows.csv")
    assert done.returncode == 0 and len(table(done.stdout)) == 3
    assert [rate for _, rate, *_ in light()] == [0.3, 0.1, 0.2]


@pytest.mark.slow
def test_a_stopped_sweep_resumes_and_remembers_what_it_had_yet_to_clean(light, start, tmp_path):
    seeds = ["--seed=1", "--seed=2", "--seed=3"]
    assert python(*SWEEP, *seeds).returncode == 0
    (tmp_path / "hold-2").touch()
    sweep = start(*seeds, "--clean")
    read_until(sweep.stderr, "[2/3] started")
    assert "still running" in python(*SWEEP, *seeds).stderr
    assert len(light()) == 5  # With no GPU, the runs take turns.
    sweep.send_signal(signal.SIGINT)
    out, err = sweep.communicate(timeout=60)
    assert sweep.returncode == 130 and "--clean" not in err
    assert [row["state"] for row in table(out)] == ["finished", "unfinished", "unfinished"]

    (tmp_path / "hold-2").unlink()
    assert python(*SWEEP, *seeds).returncode == 0
    assert [(seed, clean) for seed, *_, clean in light()[5:]] == [(2, False), (3, True)]
    assert python(*SWEEP, *seeds, "--train_steps=9").returncode == 0
    assert len(light()) == 10


@pytest.mark.slow
def test_each_run_gets_a_gpu_as_one_becomes_free(light, start, tmp_path, gpus, launch):  # noqa: F811
    gpus("0 90 0 0")
    stranger = launch("--gpu_ids=3")
    stranger.stdout.readline()
    for seed in range(4):
        (tmp_path / f"hold-{seed}").touch()
    sweep = start(*(f"--seed={seed}" for seed in range(4)))

    def gpus_after(count):
        wait_until(lambda: len(light()) >= count)
        return [taken for _, _, taken, _ in sorted(light())]

    assert gpus_after(2) == [[0], [2]]
    assert "is claimed by" in python("-m", "common.devices", "--gpu_ids=2", "--", "true").stderr
    (tmp_path / "hold-1").unlink()
    assert gpus_after(3) == [[0], [2], [2]]
    stranger.kill()
    assert gpus_after(4) == [[0], [2], [2], [3]]
    for hold in tmp_path.glob("hold-*"):
        hold.unlink()
    assert sweep.wait(60) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "flags", "expected"),
    [
        ({"SLURM_JOB_ID": "1", "CUDA_VISIBLE_DEVICES": "1,3"}, [], [[1], [3]]),
        ({"SGE_HGR_gpu": "2.000000"}, [], [[0], [1]]),
        ({}, ["--gpu_ids=2,3", "--share_gpus"], [[2], [3]]),
        ({}, ["--gpus=2"], [[0, 1], [2, 3]]),
    ],
)
def test_runs_divide_what_is_granted_or_named(
    light, start, tmp_path, gpus, monkeypatch, variables, flags, expected  # noqa: F811
):  # fmt: skip
    gpus("0 0 0 0")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for seed in (0, 1):
        (tmp_path / f"hold-{seed}").touch()
    sweep = start("--seed=0", "--seed=1", "--seed=2", *flags)
    wait_until(lambda: len(light()) >= 2)
    (tmp_path / "hold-1").unlink()
    wait_until(lambda: len(light()) == 3)
    assert [taken for _, _, taken, _ in sorted(light())] == [*expected, expected[1]]
    (tmp_path / "hold-0").unlink()
    assert sweep.wait(60) == 0


@pytest.mark.slow
def test_a_real_recipe_is_ranked_and_shown_in_tensorboard(tmp_path):
    from tensorboard import context
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.plugins import base_plugin
    from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

    flags = [*TINY["shakespeare"], "--noxla", "--train_steps=20", f"--model_dir={tmp_path}"]
    rates = ["--learning_rate=1e-5", "--learning_rate=0.01"]
    done = python("-m", "common.sweep", "recipes.shakespeare", *flags, *rates)
    assert done.returncode == 0, done.stderr
    rows = table(done.stdout)
    assert [row["learning_rate"] for row in rows] == ["0.01", "1e-05"]
    losses = {
        float(r["learning_rate"]): results(tmp_path / r["run"])["validation"]["loss"] for r in rows
    }
    assert [float(row["val_loss"]) for row in rows] == pytest.approx([*losses.values()], abs=1e-4)

    # What the HParams tab asks its server for.
    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(tmp_path))
    events.Reload()
    provider = data_provider.MultiplexerDataProvider(events, str(tmp_path))
    backend = backend_context.Context(base_plugin.TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(
        slice_size=9, allowed_statuses=api_pb2.Status.values()
    )
    groups = list_session_groups.Handler(context.RequestContext(), backend, "", request).run()
    shown = {
        group.hparams["learning_rate"].number_value: metric.value
        for group in groups.session_groups
        for metric in group.metric_values
        if metric.name.tag == "val_loss"
    }
    assert shown == pytest.approx(losses)
