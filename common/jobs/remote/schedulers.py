"""What a job needs from Slurm or Grid Engine, through their own commands."""

import contextlib
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Sequence

SCRIPT, LOG = "batch.sh", "scheduler.log"  # Both are in the job's folder.
_GPU_RESOURCES = "n?gpus?|gpu_card|NVIDIA_GPUS"  # Each Grid Engine site chooses its own name.


class Refused(Exception):
    """A scheduler's command failed. The message is what it printed."""


class Slurm:
    name = "Slurm"
    probe = ("scontrol", "ping")
    kill_warning = signal.SIGTERM

    def gpu_resource(self) -> str:
        """The cluster's name for GPUs, or an empty string if it has none."""
        return "gpu" if "gpu" in _run("sinfo", "--noheader", "--format=%G") else ""

    def submit(self, name: str, gpus: int, options: Sequence[str]) -> str:
        _refuse_array(options, r"--arr|-a")
        ours = [f"--job-name={name}", f"--output={LOG}", "--open-mode=append", "--requeue"]
        ours += ["--signal=B:USR2@120", "--parsable"]
        if gpus and not re.search(r"--gres[= ]\S*gpu|--gpus|(^| )-G", " ".join(options)):
            ours.append(f"--gres=gpu:{gpus}")
        return _queue("sbatch", *ours, *options, SCRIPT)

    def state(self, job: str) -> tuple[str, str]:
        """Returns "running" or "queued" with the reason for waiting, or else empty strings."""
        try:
            line = _run("squeue", "--noheader", f"--jobs={job}", "--states=all", "--format=%t %r")
        except Refused as error:
            if "Invalid job id" not in str(error):
                raise
            return "", ""
        code, _, reason = line.strip().partition(" ")
        if code in ("", "BF", "CA", "CD", "DL", "F", "NF", "OOM", "PR", "TO"):
            return "", ""
        is_queued = code in ("PD", "RD", "RF", "RH", "RQ", "SE")
        return ("queued", reason.removeprefix("None")) if is_queued else ("running", "")

    def cancel(self, job: str) -> None:
        _run("scancel", job)

    # The other methods are called from inside the job.

    def seconds_left(self, elapsed: float) -> float:
        limit = _seconds(self._field("TimeLimit"))
        used = _seconds(self._field("RunTime"))
        return limit - (used if used < math.inf else elapsed)

    def was_preempted(self) -> bool:
        return self._field("PreemptTime") not in ("", "None")

    def requeue(self) -> int:
        """Returns the status to exit with."""
        _run("scontrol", "requeue", os.environ["SLURM_JOB_ID"])
        return 0

    def _field(self, name: str) -> str:
        with contextlib.suppress(Refused):
            about = _run("scontrol", "show", "job", os.environ["SLURM_JOB_ID"])
            if found := re.search(rf"\s{name}=(\S+)", about):
                return found[1]
        return ""


class GridEngine:
    name = "Grid Engine"
    probe = ("qconf", "-sql")  # PBS has a qsub and a qstat too.
    kill_warning = signal.SIGUSR2

    def gpu_resource(self) -> str:
        found = re.search(rf"^({_GPU_RESOURCES})\s", _run("qconf", "-sc"), re.MULTILINE)
        return found[1] if found else ""

    def submit(self, name: str, gpus: int, options: Sequence[str]) -> str:
        _refuse_array(options, r"-t$")
        ours = ["-N", f"job-{name}" if name[0].isdigit() else name, "-cwd", "-S", "/bin/sh", "-V"]
        ours += ["-j", "y", "-r", "y", "-notify", "-terse"]
        if "-o" not in options:
            ours += ["-o", LOG]
        if gpus and not re.search(rf"[ ,]({_GPU_RESOURCES})=", " ".join(options)):
            ours += ["-l", f"{self.gpu_resource() or 'gpu'}={gpus}"]
        return _queue("qsub", *ours, *options, SCRIPT)

    def state(self, job: str) -> tuple[str, str]:
        rows = (line.split() for line in _run("qstat").splitlines())
        if not (code := next((row[4] for row in rows if row[:1] == [job]), "")):
            return "", ""
        reason = f"in an error state; see qstat -j {job}" if "E" in code else ""
        return ("queued", reason) if "q" in code else ("running", "")

    def cancel(self, job: str) -> None:
        _run("qdel", job)

    def seconds_left(self, elapsed: float) -> float:
        """The time until the lowest of the job's limits and its queue's limits."""
        limits = []
        for command in (
            ("qstat", "-j", os.environ["JOB_ID"]),
            ("qconf", "-sq", f"{os.environ['QUEUE']}@{os.getenv('HOSTNAME', os.uname().nodename)}"),
        ):
            with contextlib.suppress(Refused):
                limits += re.findall(r"\b[hs]_rt(?:=| +)([\d:]+)", _run(*command))
        return min(map(_seconds, limits), default=math.inf) - elapsed

    def was_preempted(self) -> bool:
        return False  # It suspends a job or reschedules it, and neither needs our help.

    def requeue(self) -> int:
        return 99  # Grid Engine reschedules a job that exits with this status.


Scheduler = Slurm | GridEngine
BY_NAME: dict[str, Scheduler] = {each.name: each for each in (Slurm(), GridEngine())}


def find() -> Scheduler:
    """The first scheduler that answers."""
    _load_profile()
    reasons = []
    for scheduler in BY_NAME.values():
        if shutil.which(scheduler.probe[0]):
            try:
                _run(*scheduler.probe)
                return scheduler
            except Refused as error:
                reasons.append(f"{scheduler.name} does not answer: {error}")
    raise Refused(
        "\n".join(reasons)
        or "Neither Slurm's sbatch nor Grid Engine's qsub is in the PATH. Run this on a cluster's "
        "login node, or name that node with --run_on."
    )


def _refuse_array(options: Sequence[str], array_option: str) -> None:
    """All the tasks of an array job would train in one run folder."""
    if any(re.match(array_option, option) for option in options):
        raise Refused("--submit_options cannot make an array job. Submit a sweep instead.")


def _load_profile() -> None:
    """Many clusters add the scheduler to the PATH in a profile, which ssh does not read for us."""
    if not any(shutil.which(scheduler.probe[0]) for scheduler in BY_NAME.values()):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            shell = ["bash", "--login", "-c", r"printf '\0'; env -0"]
            done = subprocess.run(shell, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
            entries = os.fsdecode(done.stdout).split("\0")[1:-1]
            os.environ.update(entry.partition("=")[::2] for entry in entries)


def _run(*command: str) -> str:
    _load_profile()
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=45
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Refused(str(error)) from None
    if done.returncode:
        raise Refused((done.stderr + done.stdout).strip())
    return done.stdout


def _queue(*command: str) -> str:
    """Returns the new job's ID."""
    try:
        output = _run(*command)
    except Refused as error:
        raise Refused(
            f"{error}\nThe command was: {shlex.join(command)}\n"
            "Change it with --submit_options or --gpus. --gpus=0 asks for no GPU."
        ) from None
    if not (found := re.search(r"^(\d+)(;|$)", output, re.MULTILINE)):
        raise Refused(f"{command[0]} printed no job ID: {output.strip()}")
    return found[1]


def _seconds(duration: str) -> float:
    """Reads [[[DAYS-]HOURS:]MINUTES:]SECONDS. Anything else, such as UNLIMITED, is infinite."""
    if not re.fullmatch(r"\d[\d:-]*", duration):
        return math.inf
    parts = reversed(re.split("[:-]", duration))
    return sum(
        int(part or 0) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False)
    )
