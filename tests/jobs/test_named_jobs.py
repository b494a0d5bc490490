"""Several jobs from one folder, and `python -m common.jobs`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from common.base.errors import UserError
from common.base.settings.devices import JobSettings
from common.jobs import records, session
from common.jobs.entry import in_order
from common.jobs.plan import Job
from tests.support import read_until, wait_until

slow = pytest.mark.slow


def contents(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("--a=1 --b 2 --c", "--c --b=2 -a 1", True),
        ("x.csv --a=1 y.csv", "--a=1 x.csv y.csv", True),
        ("--a -1 --b -2", "--b -2 --a -1", True),
        ("--a -1 --b -2", "--a -2 --b -1", False),
        ("--a=1 --a=2", "--a=2 --a=1", False),
        ("--x --nox", "--nox --x", False),
        ("x.csv y.csv", "y.csv x.csv", False),
        ("--a 1 2 --b 3", "--a 1 --b 3 2", False),
        ("-- --a --b", "-- --b --a", False),
    ],
)
def test_only_the_order_of_different_flags_does_not_matter(one, other, is_same):
    assert (in_order(one.split()) == in_order(other.split())) is is_same


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"detach": True}, "need --run_on or --submit"),
        ({"env": ("A=1",)}, "need --run_on or --submit"),
        ({"run_on": "a", "submit_options": "-p x"}, "needs --submit"),
        ({"submit": True, "job_name": "../x"}, "letters"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(keywords, cause):
    with pytest.raises(UserError, match=cause):
        JobSettings(**keywords)


def test_an_interrupted_upload_blocks_no_other_job_and_can_be_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    unnamed = records.Record("desktop", str(tmp_path), "key", "python train.py", "", "3.11")
    unnamed.save()
    session._check_beside(Job("cluster", Path("train.py"), []), unnamed, has_ended=False)
    assert records.named(unnamed.command_to("remove").split()[-1]) == unnamed


def test_each_job_has_its_own_files_and_unchanged_data_is_stored_once(desk):
    desk.write({"config.txt": "first", "log.txt": ""})
    desk.write(dict.fromkeys(("big.txt", "big2.txt"), "x" * 3_000_000))
    desk.script("""
        name = os.environ["WHO"]
        wait_for(name)
        os.system(f"echo {name} >> log.txt")
        os.system(f"echo {name} >>big2.txt")
        with open("big.txt", "a") as file:
            file.write(name)
        names = ("config.txt", "big.txt", "big2.txt", "log.txt")
        print(*(Path(f).read_text().strip("x\\n") for f in names))
    """)
    python = desk.home / "python"  # A read-only file stops it, as it stops any user but root.
    python.write_text(f'#!/bin/sh\nexec setpriv --bounding-set=-all {sys.executable} "$@"\n')
    python.chmod(0o755)
    desk.flags[1] = f"--remote_python={python}"
    desk.run("--send=*.txt", "--detach", "--job_name=one", "--env=WHO=a")
    desk.write({"config.txt": "second"})
    desk.environ["WHO"] = "b"
    assert "Sending 1 file " in desk.run("--send=*.txt", "--detach", "--env", "WHO")[1]
    assert len({path.stat().st_ino for path in desk.home.rglob("big.txt")}) == 1
    assert desk.states() == {"one": "running", "job-1": "running"}

    desk.release("a")
    out, err = desk.jobs("attach", "one")
    assert out.endswith("first a a a\n") and "changed since job one started: config.txt" in err
    desk.release("b")
    out, err = desk.jobs("attach", "job-1")
    assert out.endswith("second b b b\n") and "log.from-desktop.txt" in err
    assert (desk.read("log.txt"), desk.read("log.from-desktop.txt")) == ("a\n", "b\n")
    assert desk.jobs("logs", "one")[0] == "waiting for a\nfirst a a a\n"


@slow
def test_the_commands_find_stop_and_remove_a_job(desk):
    desk.script("""
        print(sys.argv[1:], os.environ["TOKEN"], file=sys.stderr)
        try:
            wait_for("ever")
        except KeyboardInterrupt:
            Path("saved").write_text("step 5")
            sys.exit(130)
    """)
    desk.run("--a=1", "--b", "2", "--env=TOKEN=t0p", "--job_name=mine", "--detach")
    process = desk.start("--env=TOKEN=t0p", "--b=2", "--a=1")
    read_until(process.stderr, "still running. Attaching")
    assert read_until(process.stderr, "t0p").count("t0p") == 1  # It is not among the arguments.
    os.killpg(process.pid, signal.SIGQUIT)
    assert "jobs attach mine" in desk.finish(process)[1]
    assert "jobs stop mine" in desk.run("--a=2", "--job_name=mine", status=1)[1]
    assert "jobs stop mine" in desk.jobs("remove", "mine", status=1)[1]
    assert "No job is named typo" in desk.jobs("logs", "typo", status=1)[1]

    desk.jobs("stop", "mine")
    assert desk.read("saved") == "step 5" and len(desk.starts) == 1
    desk.script("sys.exit(3)")
    assert "now named mine.1" in desk.run("--job_name=mine", status=3)[1]
    assert "waiting for ever" in desk.jobs("logs", "mine.1")[0]
    desk.jobs("remove", "mine")
    assert len(list(desk.home.glob(".tf-recipes/jobs/*"))) == 1
    desk.laptop.unplug()
    table = desk.jobs("list")[0]
    assert "mine.1  stopped (status 130)" in table and "t0p" not in table


@slow
def test_a_second_conflict_keeps_the_copy_of_the_first(desk):
    desk.script("wait_for('go'); Path('out.txt').write_text(sys.argv[3])")
    for name in "ab":
        desk.run(name, f"--job_name={name}", "--detach")
    desk.write({"out.txt": "mine"})
    desk.release("go")
    assert all("out.txt was changed both" in desk.jobs("attach", name)[1] for name in "ab")
    names = ("out.txt", "out.from-desktop.txt", "out.from-desktop-2.txt")
    assert list(map(desk.read, names)) == ["mine", "a", "b"]


@slow
def test_a_forgotten_run_never_enters_the_folder_of_a_new_one(desk):
    desk.script("train('forgotten', 10); wait_for('go'); train('forgotten', 900)")
    desk.run("--detach", "--job_name=old")
    wait_until((desk.mirror / "runs/job/checkpoints/step-10.npz").exists)
    desk.jobs("fetch", "old")
    assert "would continue from" in desk.run("--seed=2", status=1)[1]

    run = desk.project / "runs/job"
    shutil.rmtree(run)
    new = {
        "run.json": '{"recipe": "job", "format": 3, "id": "new"}',
        "checkpoints/step-5.npz": "new",
    }
    desk.write({f"runs/job/{name}": text for name, text in new.items()})
    desk.release("go")
    assert "is in runs/job.from-desktop" in desk.jobs("attach", "old")[1]
    assert contents(run) == new
    aside = contents(desk.project / "runs/job.from-desktop")
    assert aside.keys() == {"run.json", "checkpoints/step-10.npz", "checkpoints/step-900.npz"}


@slow
def test_two_jobs_that_continue_one_run_are_kept_apart(desk):
    desk.script("wait_for('go'); train('same', sys.argv[3])")
    desk.release("go")
    desk.run("1")
    (desk.home / "go").unlink()
    desk.run("2", "--detach", "--job_name=a")
    assert "job a also uses runs/job" in desk.run("3", "--detach", "--job_name=b")[1]
    desk.release("go")
    for name, folder, step in (("a", "job", 2), ("b", "job.from-desktop", 3)):
        desk.jobs("attach", name)
        saved = sorted(os.listdir(desk.project / "runs" / folder / "checkpoints"))
        assert saved == ["step-1.npz", f"step-{step}.npz"]
    assert json.loads(desk.read("runs/job.from-desktop/run.json"))["id"] == "same"


@slow
def test_links_and_empty_folders_come_back_and_a_file_may_become_a_folder(desk):
    desk.write({"model": "file", "logs/a.txt": "old", "diary.txt": "mine"})
    desk.script("""
        os.remove("model")
        os.makedirs("model/empty")
        Path("model/weights").write_text("new")
        os.remove("logs/a.txt")
        os.rmdir("logs")
        Path("logs").write_text("now a file")
        os.symlink("model", "latest")
        os.symlink(os.path.abspath("model/weights"), "best")
        os.symlink("/etc/hostname", "outside")
        os.symlink("diary.txt", "withheld")
    """)
    _, err = desk.run("--send=model", "--send=logs")
    assert (desk.read("model/weights"), desk.read("model.before-desktop")) == ("new", "file")
    assert (desk.read("logs"), desk.read("logs.before-desktop/a.txt")) == ("now a file", "old")
    assert (desk.project / "model/empty").is_dir()
    links = {p.name: os.readlink(p) for p in desk.project.iterdir() if p.is_symlink()}
    assert links == {"latest": "model", "best": "model/weights"}
    assert "outside" in err and "withheld" in err

    desk.script(
        "os.remove('latest'); os.symlink('model/empty', 'latest'); print(open('best').read())"
    )
    assert desk.run("--send=")[0] == "new\n"
    assert os.readlink(desk.project / "latest") == "model/empty"


def small_disk(*command, at, size):
    """The command, with a small disk of its own mounted at a folder."""
    at.mkdir(exist_ok=True)
    return ["sh", "-c", f'mount -t tmpfs -o size={size} none "$0" && exec "$@"', at, *command]


@slow
def test_a_full_remote_disk_is_named_and_the_error_is_kept(desk):
    (desk.home / ".tf-recipes").mkdir()
    enter = ["nsenter", "--mount", f"--target={desk.sshd.pid}"]
    mount = ["mount", "-t", "tmpfs", "-o", "size=12m", "none", desk.home / ".tf-recipes"]
    subprocess.run([*enter, *mount], check=True)
    desk.script("""
        try:
            Path("__pycache__").mkdir()  # This is not fetched.
            Path("__pycache__/big").write_bytes(bytes(20_000_000))
        finally:
            print("progress\\n" * 300_000)
    """)
    _, err = desk.run(status=1)
    assert "OSError: [Errno 28]" in err and "filled up" in err and "restart" not in err
    assert "~/.tf-recipes" in (err := desk.run(status=1)[1]) and "is full" in err


@slow
def test_a_full_local_disk_is_named_and_nothing_is_left_behind(desk):
    out = desk.project / "out"
    desk.script("Path('out/big').write_bytes(bytes(3_000_000))")
    command = ("sh", "-c", '"$@"; status=$?; ls -A out; exit $status', "sh", sys.executable)
    command = small_disk(*command, "job.py", *desk.flags, "--out=out", at=out, size="1m")
    left, err = desk.finish(desk.laptop.start(*command, env=desk.environ, cwd=desk.project), 1)
    assert f"disk that holds {out} on this machine is full" in err and left == ""
    desk.jobs("fetch", "job-1")
    assert (out / "big").stat().st_size == 3_000_000
    assert sorted(os.listdir(desk.project)) == ["job.py", "out"]
