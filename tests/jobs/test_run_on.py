"""--run_on from end to end, with jobs that need no TensorFlow."""

import contextlib
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import read_until, wait_until

slow = pytest.mark.slow
TEXTS = ["two words", "it's", '"q"', "$(touch ran) `touch ran`; *", "", "é\\n\n", "--sep=/", "~"]


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_a_command_runs_there_with_its_text_data_streams_and_status(desk):
    data, output = desk.local / "my data/a 'b'.txt", desk.local / "results/out.txt"
    data.parent.mkdir()
    data.write_text("outside")
    desk.write({".gitignore": "*.bin\nlogs/\n", "big.bin": "", "named.bin": "named"})
    desk.write({".env": "KEY=1", "env3/pyvenv.cfg": "", "logs/old": "", "lib/helper.py": ""})
    desk.script("""
        data, named, output = (Path(word.partition("=")[2]) for word in sys.argv[3:6])
        output.parent.mkdir()
        output.write_text(data.read_text() + named.read_text())
        Path("made.bin").write_bytes(bytes(range(256)))
        print(json.dumps([sys.argv[6:], str(Path.home()), sys.stdin.read()]))
        sys.exit(f"see {os.path.abspath('made.bin')}")
    """)
    flags = [f"--data={data}", "--extra=named.bin", f"--out={output}", *TEXTS]
    process = desk.start(*flags, stdin=subprocess.PIPE)
    out, err = desk.finish(process, status=1, stdin="line\n" * 50_000)

    assert json.loads(out) == [TEXTS, str(desk.home), "line\n" * 50_000]
    assert output.read_text() == "outsidenamed"
    assert (desk.project / "made.bin").read_bytes() == bytes(range(256))
    assert f"see {desk.project}/made.bin" in err
    assert "Fetched 2 files (" in err
    assert "secrets): .env" in err and "git): big.bin, logs" in err
    sent = {".gitignore", "job.py", "lib/helper.py", "named.bin"}
    assert files_in(desk.mirror) == {*sent, "made.bin"}
    wait_until(lambda: not desk.laptop.processes() and len(desk.desktop.processes()) == 1, 20)


@slow
def test_no_local_file_is_lost(desk):
    names = ("edited.txt", "updated.txt", "removed.txt", "model.keras")
    desk.write({".gitignore": "*.keras", **dict.fromkeys(names, "old")})
    desk.script("""
        Path("early.txt").write_text("early")
        wait_for("go")
        for name in ("edited.txt", "updated.txt", "early.txt", "new.txt", "model.keras", "../up"):
            Path(name).write_text("job")
        os.remove("removed.txt")
    """)
    process = desk.start("--send=*.txt")
    wait_until((desk.project / "early.txt").exists)  # It comes while the job still runs.
    desk.write(dict.fromkeys(("edited.txt", "early.txt", "new.txt"), "mine"))
    desk.release("go")
    _, err = desk.finish(process)

    for name in ("edited", "early", "new"):
        assert (desk.read(f"{name}.txt"), desk.read(f"{name}.from-desktop.txt")) == ("mine", "job")
        assert f"{name}.txt was changed both here and by job job-1" in err
    assert (desk.read("updated.txt"), desk.read("removed.txt")) == ("job", "old")
    assert (desk.read("model.keras"), desk.read("model.before-desktop.keras")) == ("job", "old")
    assert not (desk.local / "up").exists() and f"wrote {desk.local}/up, outside" in err

    # The next job sees the folder as it is here now.
    (desk.project / "updated.txt").unlink()
    desk.write({"model.keras": "retrained here"})
    desk.script("print(Path('edited.txt').read_text(), *sorted(os.listdir()))")
    edited, *listed = desk.run("--send=*ed.txt")[0].split()
    assert edited == "mine" and "removed.txt" in listed
    assert not {"updated.txt", "model.keras"} & set(listed)
    assert "Sending 0 files" in desk.run("--send=*ed.txt")[1]


@slow
def test_the_same_command_attaches_and_never_starts_a_second_job(desk):
    desk.script("""
        wait_for("first")
        wait_for("second")
        Path("result").write_text("done")
        sys.exit(7)
    """)
    twins = [desk.start(), desk.start()]
    for process, number in zip(twins, (signal.SIGKILL, signal.SIGHUP), strict=True):
        read_until(process.stdout, "waiting for first")
        os.killpg(process.pid, number)
        desk.finish(process, -number)

    process = desk.start()
    read_until(process.stderr, "still running. Attaching")
    desk.release("first")
    read_until(process.stdout, "waiting for second")
    desk.laptop.unplug()
    assert "The job keeps running" in desk.finish(process, 1)[1]
    desk.release("second")
    desk.wait_for_end()
    link = ["ip", "-n", desk.laptop.namespace, "link", "set", "cable", "up"]
    subprocess.run(link, check=True)

    out, err = desk.run(status=7)
    assert out == "waiting for first\nwaiting for second\n" and "has ended" in err
    assert desk.read("result") == "done" and len(desk.starts) == 1
    desk.run(status=7)
    assert len(desk.starts) == 2


@slow
def test_ctrl_c_saves_stops_and_fetches(desk):
    desk.script("""
        if "--stubborn" in sys.argv:
            signal.signal(signal.SIGINT, lambda *_: print("no"))
        try:
            wait_for("ever")
        except KeyboardInterrupt:
            time.sleep(0.5)
            Path("saved").write_text("step 5")
            sys.exit(130)
    """)
    process = desk.start()
    read_until(process.stdout, "waiting")
    os.killpg(process.pid, signal.SIGINT)  # As a terminal does, to ssh too.
    desk.finish(process, 130)
    assert desk.read("saved") == "step 5"

    process = desk.start("--stubborn")
    for answer in ("waiting", "no", "no"):
        read_until(process.stdout, answer)
        os.killpg(process.pid, signal.SIGINT)
    desk.finish(process, 128 + signal.SIGKILL)
    wait_until(lambda: len(desk.desktop.processes()) == 1, 20)


@slow
def test_a_job_that_a_restart_cut_off_gives_its_files_and_can_start_again(desk):
    desk.script("Path('partial').write_text('so far'); wait_for('go')")
    process = desk.start()
    read_until(process.stdout, "waiting")
    os.killpg(process.pid, signal.SIGKILL)
    (job,) = desk.starts
    for pid in [*set(desk.desktop.processes()) - {desk.sshd.pid, job}, job]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert "was cut off" in desk.run(status=1)[1]
    assert desk.read("partial") == "so far"
    desk.release("go")
    desk.run()


@slow
def test_a_run_that_starts_over_there_is_not_mixed_with_the_old_one(desk):
    old = ["checkpoints/step-10.best.npz", "checkpoints/step-90.best.npz", "results.json"]
    desk.write({".gitignore": "runs/", "runs/job/notes.txt": "mine"})
    desk.write({"runs/job/run.json": '{"recipe": "job", "format": 3, "id": "old"}'})
    desk.write({f"runs/job/{name}": "old" for name in old})
    desk.script("""
        for path in [*Path("runs/job/checkpoints").iterdir(), Path("runs/job/results.json")]:
            path.unlink()
        train("new", 95)
        wait_for("go")
        Path("runs/job/checkpoints/step-95.npz").rename("runs/job/checkpoints/step-97.best.npz")
    """)
    process, run = desk.start("--clean"), desk.project / "runs/job"
    wait_until((run / "checkpoints/step-95.npz").exists)
    desk.release("go")
    desk.finish(process)
    assert os.listdir(run / "checkpoints") == ["step-97.best.npz"]
    (aside,) = (run / ".superseded").iterdir()
    assert files_in(aside) == {*old, "run.json"} and (run / "notes.txt").exists()


@slow
def test_a_large_copy_is_asked_about_and_a_terminal_stays_one(desk):
    desk.script("print(str([os.isatty(s) for s in range(3)]) + input('you> ').upper())")
    with (desk.project / "huge").open("wb") as file:
        file.truncate(2 * 10**9)
    _, err = desk.run("--send=huge", status=1)
    assert "(2.0 GB)" in err and "largest: huge" in err and "--max_send_gb=3" in err
    assert not desk.mirror.exists()

    (desk.project / "huge").unlink()
    desk.write({"wanted.txt": "", "unwanted.txt": ""})
    for answer, status, expected in (
        ("c\nn\ny\nn", 1, "Nothing was sent"),  # It asks about each file, and then the size.
        ("y", 0, "[True, True, True]HELLO"),
    ):
        keyboard, terminal = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        command = ("setsid", "--ctty", "--wait", sys.executable, "job.py", *desk.flags)
        options = {"env": desk.environ, "cwd": desk.project, **streams}
        process = desk.laptop.start(*command, "--max_send_gb=0", **options)
        os.close(terminal)
        with open(keyboard, "r+b", buffering=0) as screen:
            screen.write(f"{answer}\nhello\n".encode())
            shown = b""
            with contextlib.suppress(OSError):  # How a terminal ends.
                while chunk := screen.read(4096):
                    shown += chunk
            assert expected in shown.decode()
            assert process.wait(60) == status
    assert files_in(desk.mirror) == {"job.py", "wanted.txt"}


@slow
def test_only_what_was_agreed_is_sent_and_what_comes_back_stays_private(desk):
    # The rsync of macOS speaks this older protocol.
    (desk.tools / "rsync").write_text(f'#!/bin/sh\nexec {shutil.which("rsync")} --protocol=29 "$@"')
    (desk.tools / "rsync").chmod(0o755)
    desk.write({"in/rows.csv": "1,2", "notes.txt": "mine", "openai_key.txt": "x"})
    (desk.project / "in/rows.csv").chmod(0o600)
    (desk.local / "private").mkdir()
    (desk.project / "link").symlink_to(desk.local / "private")
    desk.script("""
        for folder in ("out", "link"):
            os.makedirs(folder, exist_ok=True)
            Path(folder, "copy.csv").write_text(Path("in/rows.csv").read_text())
        print(os.getenv("KERAS_BACKEND"), os.getenv("TF_USE_LEGACY_KERAS"), os.getenv("MY_TOKEN"))
    """)
    _, err = desk.run(status=1)
    assert "--send=in/" in err and "--send=notes.txt" in err and not desk.mirror.exists()

    desk.environ |= {"KERAS_BACKEND": "jax", "TF_USE_LEGACY_KERAS": "1", "MY_TOKEN": "x"}
    out, err = desk.run("--send=in/", "--send=openai_key.txt")
    assert out == "jax 1 None\n" and "link/copy.csv, outside" in err
    assert (desk.mirror / "openai_key.txt").exists() and not os.listdir(desk.local / "private")
    private = [desk.mirror / "in/rows.csv", desk.project / "out", desk.project / "out/copy.csv"]
    assert not any(path.stat().st_mode & 0o077 for path in [*private, desk.home / ".tf-recipes"])

    # Neither the job's own files nor the log of this command are asked about.
    (desk.project / "notes.txt").unlink()
    with (desk.project / "run.log").open("w") as log:
        assert desk.start("--data=in", stdout=log).wait(120) == 0
    assert files_in(desk.mirror) == {"job.py", "in/rows.csv", "out/copy.csv", "link/copy.csv"}
    assert not list(desk.home.rglob("openai_key.txt"))


@slow
def test_a_jump_host_may_take_its_time_and_asks_once(desk):
    jump = f"{desk.tools}/ssh -oProxyCommand=none -W %h:%p desktop"
    with (desk.tools / "config").open("a") as config:  # The wait stands for a second factor.
        config.write(f"ProxyCommand sh -c 'echo >>{desk.tools}/asked; sleep 12; exec {jump}'\n")
    desk.script("Path('result').write_text('done')")
    desk.run()
    assert desk.read("result") == "done" and (desk.tools / "asked").read_text() == "\n"


@slow
def test_what_is_missing_is_named_with_its_fix(desk):
    desk.script("")

    def refused(*flags):
        _, err = desk.finish(desk.python("job.py", "--run_on=root@desktop", *flags), 1)
        assert "Traceback" not in err
        return err

    assert "ssh-copy-id" in refused("--run_on=nobody@desktop")
    assert "could not log in" in refused("--run_on=desktop:1")
    assert "is not a Python 3.11" in refused("--remote_python=/no where/python; touch ran")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", desk.home / "bare"], check=True)
    assert "lacks tensorflow" in refused("--remote_python=~/bare/bin/python")

    (desk.home / "bin").mkdir()
    (desk.home / "bin/sh").symlink_to("/bin/sh")
    (desk.home / ".bashrc").write_text('PATH="$HOME/bin"')
    assert "has no Python 3.11" in refused()
    assert "desktop has no rsync" in refused(desk.flags[1])
    (desk.home / ".bashrc").write_text("echo Welcome")
    assert "prints 'Welcome'" in refused(desk.flags[1])

    for program in ("ip", "sh"):
        (desk.tools / program).symlink_to(Path(shutil.which(program)))
    desk.environ["PATH"] = str(desk.tools)
    assert "needs rsync on this machine" in refused()
    assert not (desk.home / "starts").exists()
