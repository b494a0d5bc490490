"""The job scripts, as shipped, on Debian's real schedulers."""

import pytest

from tests.support import TINY, assert_same_losses, checkpoints, results, wait_until

pytestmark = pytest.mark.cluster


def job_flags(tmp_path, steps):
    return ["census", *TINY["census"], f"--model_dir={tmp_path}/run", f"--train_steps={steps}"]


def wait_for(log, text):
    wait_until(lambda: log.exists() and text in log.read_text(), 120)


def assert_resumes(submit, log, tmp_path):
    saved = int(checkpoints(tmp_path / "run")[-1].name[5:13])
    submit(saved + 5)
    wait_for(log, "Try next")
    assert f"from step {saved}." in log.read_text()
    assert results(tmp_path / "run")["step"] == saved + 5


def test_slurm_warns_before_the_time_limit_and_the_job_resumes(node, tmp_path):
    run, log = node("slurm").run, tmp_path / "log"

    def submit(steps):
        return run(
            "sbatch", "--parsable", "-o", log, "jobs/slurm.sh", *job_flags(tmp_path, steps)
        ).strip()

    job = submit(10**8)
    wait_for(log, "Weights on")
    run("scontrol", "update", f"job={job}", "TimeLimit=2")
    wait_for(log, "on SIGUSR2")
    wait_until(lambda: "ExitCode=140:0" in run("scontrol", "show", "job", job))
    assert_resumes(submit, log, tmp_path)


def test_a_slurm_step_with_two_tasks_trains_as_one_cluster(node, tmp_path, reference):
    _, *flags = job_flags(tmp_path, 20)
    node("slurm").run("srun", "--ntasks=2", ".venv/bin/python", "-m", "recipes.census", *flags)
    assert len(results(tmp_path / "run")["devices"]) == 2
    assert_same_losses(tmp_path / "run", reference("census"))


def test_grid_engine_warns_before_a_suspension_and_a_kill_and_the_job_resumes(node, tmp_path):
    run, log = node("grid_engine").run, tmp_path / "log"

    def submit(steps):
        return run(
            "qsub", "-terse", "-o", log, "jobs/grid_engine.sh", *job_flags(tmp_path, steps)
        ).strip()

    job = submit(10**8)
    wait_for(log, "Weights on")
    run("qmod", "-sj", job)
    wait_for(log, "on SIGUSR1, and continuing")
    run("qmod", "-usj", job)
    run("qdel", job)
    wait_for(log, "on SIGUSR2")
    assert_resumes(submit, log, tmp_path)
