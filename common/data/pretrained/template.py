"""Renders a model's chat template, which is a Jinja program that someone else wrote.

Jinja's sandbox keeps a template from reaching Python, but not from using up time and memory. So
templates are rendered by another process, which the operating system limits.
"""

import atexit
import contextlib
import json
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from datetime import datetime

from common.data.pretrained import template_worker

_lock = threading.Lock()
_running: list[subprocess.Popen[bytes]] = []  # The worker, once it has been started.


class TemplateError(Exception):
    pass


def render(source: str, contexts: Sequence[Mapping[str, object]], now: datetime) -> list[str]:
    """Returns the text for each set of variables."""
    with _lock:
        answer = _ask(json.dumps([source, now.isoformat(), contexts]).encode() + b"\n")
    if "error" in answer:
        raise TemplateError(answer["error"])
    return answer["texts"]


def _ask(request: bytes) -> dict[str, list[str]]:
    if not _running:
        command, pipe = [sys.executable, "-P", template_worker.__file__], subprocess.PIPE
        _running.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True))
    worker = _running[0]
    assert worker.stdin and worker.stdout
    try:
        with contextlib.suppress(BrokenPipeError):
            worker.stdin.write(request)
            worker.stdin.flush()
        if line := worker.stdout.readline():
            return json.loads(line)
        if worker.wait() == -signal.SIGPROF:
            raise TemplateError(f"it runs for more than {template_worker.MAX_SECONDS} seconds.")
        raise TemplateError(f"the process that renders it ended with status {worker.returncode}.")
    except BaseException:  # After an interrupt, the next request would get this one's answer.
        _stop()
        raise


@atexit.register
def _stop() -> None:
    while _running:
        with contextlib.suppress(BrokenPipeError), _running.pop() as worker:
            worker.kill()
