"""Runs a job on a compute node, and queues it again at the time limit or after a preemption."""

import math
import signal
import subprocess
import sys
import time
from pathlib import Path

from common.jobs.remote import job_folder, schedulers
from common.jobs.remote.job_folder import Recorder, Task
from common.jobs.remote.schedulers import Scheduler

_SECONDS_TO_SAVE = 120  # A short job gets a quarter of its time limit.
_MOST_ATTEMPTS = 100


def run(folder: Path, task: Task, scheduler: Scheduler) -> int:
    """Returns the status to exit with. The job stays in our process group, which gets signals."""
    recorder, timer = Recorder(folder), _Timer(scheduler)
    signal.signal(signal.SIGINT, lambda *_: None)

    def start(words: list[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, *words],
            cwd=task["folder"],
            env=job_folder.environ(sys.executable, task),
            stdin=subprocess.DEVNULL,
            stdout=recorder.stream(1),
            stderr=recorder.stream(2),
        )

    process = start(task["words"])
    for numbers in recorder.follow(process):
        for number in filter(None, [*numbers, timer.due_signal()]):
            process.send_signal(number)
    status = process.returncode
    time.sleep(0.2)  # The scheduler's signal may reach the job just before it reaches us.

    was_interrupted = status != 0 and not any(job_folder.numbers(folder / "signals"))
    if was_interrupted and (timer.has_expired or timer.is_being_killed):
        job_folder.append(folder / "attempts", status)
    if was_interrupted and (timer.has_expired or scheduler.was_preempted()):
        cause = "reached its time limit" if timer.has_expired else "was preempted"
        obstacle = _obstacle(job_folder.numbers(folder / "attempts")) if timer.has_expired else ""
        if not obstacle:
            recorder.say(f"The job {cause}. It is being queued again, and will resume.")
            try:
                return scheduler.requeue()
            except schedulers.Refused as error:
                obstacle = f"{scheduler.name} refused: {error}"
        if not timer.is_being_killed:
            recorder.say(f"The job {cause}, and is not queued again. {obstacle}")
    if was_interrupted and timer.is_being_killed:
        recorder.say(f"{scheduler.name} ended the job.")
        return 1  # There is no final status yet, because the scheduler may start the job again.
    if status == 0 and timer.has_expired:
        recorder.say(
            "The job was sent SIGTERM near its time limit and exited with status 0, so it counts "
            "as finished. A script that wants to be queued again must exit with status 143."
        )
    if task["afterwards"]:
        list(recorder.follow(start(task["afterwards"])))
    recorder.finish(status)
    return int(status != 0)  # Grid Engine gives the statuses 99 and 100 a meaning of its own.


def _obstacle(statuses: list[int]) -> str:
    """Why another attempt would be wasted. A job that has saved exits with 128 plus the signal."""
    if len(statuses) >= _MOST_ATTEMPTS:
        return f"It has run {len(statuses)} times. Submit it again to continue."
    if len(statuses) > 1 and max(statuses[-2:]) <= 128:
        return (
            "Twice in a row, it did not save before it ended. Give it a longer time limit in "
            "--submit_options."
        )
    return ""


class _Timer:
    """Watches the time limit, and the scheduler's warnings."""

    def __init__(self, scheduler: Scheduler):
        self._scheduler, self._began = scheduler, time.monotonic()
        self._check_at, self._repeat_at, self._kill_at = 0.0, math.inf, math.inf
        self._was_warned = self.has_expired = self.is_being_killed = False
        for number in (signal.SIGTERM, signal.SIGUSR2):
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        if number == self._scheduler.kill_warning:
            self.is_being_killed = True
            # The job usually gets the warning too, but Slurm can be set to signal only us.
            self._repeat_at = min(self._repeat_at, time.monotonic() + 5)
        else:  # Slurm's warning, which comes two or three minutes before the limit.
            self._was_warned, self._check_at = True, 0.0

    def due_signal(self) -> int:
        """The signal to send to the job now, or 0."""
        now = time.monotonic()
        if now > self._kill_at:
            return signal.SIGKILL
        if now > self._repeat_at:
            self._repeat_at = math.inf
            return signal.SIGTERM
        if self.has_expired or self.is_being_killed or now < self._check_at:
            return 0
        left = self._scheduler.seconds_left(now - self._began)  # The limit may have been changed.
        margin = min(_SECONDS_TO_SAVE, (now - self._began + left) / 4)
        is_asked = self._was_warned and left > 2 * _SECONDS_TO_SAVE  # Someone else sent it.
        self._was_warned, self._check_at = False, now + left - margin
        if left > margin + 1 and not is_asked:
            return 0
        # Once the limit has passed, a job can no longer ask to be queued again.
        self.has_expired, self._kill_at = True, now + 0.9 * min(left, margin)
        return signal.SIGTERM
