"""Renders chat templates, in a process whose time and memory are limited. See `template.py`.

It runs as a script, and answers each line of JSON on its input with a line of JSON.
"""

import contextlib
import functools
import json
import re
import resource
import signal
import sys
from datetime import datetime
from typing import NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS = 3  # Of processor time, for one request.
MAX_BYTES = 1 << 30
MAX_ADDED_CHARACTERS = 100_000  # What a template may write, beyond four times its input.


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(16)
def _compiled(source: str) -> jinja2.Template:
    """Gives the template the options, functions and filters that transformers gives it."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    # transformers' `generation` tags only mark the replies, and do not change the text.
    source = re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", source)
    constants = {"raise_exception": _raise_exception, "tools": None, "documents": None}
    return sandbox.from_string(source, constants)


def _answer(line: bytes) -> dict[str, object]:
    source, time, contexts = json.loads(line)
    try:
        now = datetime.fromisoformat(time)
        texts = [_compiled(source).render(each, strftime_now=now.strftime) for each in contexts]
    except MemoryError:
        return {"error": f"it needs more than {MAX_BYTES >> 30} GiB of memory."}
    except Exception as error:  # A template is a program, so it can fail in any way.
        return {"error": str(error)[:500]}
    if max(map(len, texts)) > (limit := 4 * len(line) + MAX_ADDED_CHARACTERS):
        return {"error": f"it writes more than {limit:,} characters."}
    return {"texts": texts}


def main() -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(signal.Signals[name], signal.SIG_IGN)  # It ends when its parent does.
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # Its signal kills the process.
        print(json.dumps(_answer(line)), flush=True)


if __name__ == "__main__":
    main()
