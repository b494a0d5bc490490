"""Timing contenders in turns, each in a process of its own. Needs only the standard library.

A contender warms up and says so, then does one round of work for each line on its input. Only one
works at any moment, and turns alternate, so that a noisy machine slows them all alike.
"""

import itertools
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Round = Callable[[], float]  # Does some work, and returns how many items that was.


def compete(contenders: Mapping[str, Callable[..., Round]]) -> None:
    """A contender's `main`. The command line names one of `contenders`, and its arguments."""
    answers, sys.stdout = sys.stdout, sys.stderr
    work = contenders[sys.argv[1]](*sys.argv[2:])
    for _ in itertools.chain(["the warm-up"], sys.stdin):
        started = time.perf_counter()
        items, seconds = work(), time.perf_counter() - started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        megabytes = peak / (1e6 if sys.platform == "darwin" else 1e3)
        outcome = {"items": items, "seconds": seconds, "peak_mb": megabytes}
        print(json.dumps(outcome), file=answers, flush=True)


def hold(commands: Mapping[str, Sequence[str]], rounds: int) -> dict[str, dict[str, Any]]:
    """Each contender's median rate, the rate of each round, its peak memory and its start-up.

    `warm_seconds` ends with the warm-up round, and `compile_seconds` is what that took extra.
    """
    processes: dict[str, Any] = {}
    results: dict[str, dict[str, Any]] = {}
    warm_ups = {}

    def answer(name: str) -> dict[str, float]:
        if not (line := processes[name].stdout.readline()):
            raise SystemExit(f"{name} failed: {' '.join(commands[name])}")
        return json.loads(line)

    try:
        for name, command in commands.items():
            started = time.perf_counter()
            processes[name] = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            warm_ups[name] = answer(name)
            results[name] = {"warm_seconds": time.perf_counter() - started, "rates": []}
        for _ in range(rounds):
            for name, process in processes.items():
                print(file=process.stdin, flush=True)
                outcome = answer(name)
                results[name]["rates"].append(outcome["items"] / outcome["seconds"])
                results[name]["peak_mb"] = outcome["peak_mb"]
    finally:
        for process in processes.values():
            process.communicate()
    for name, first in warm_ups.items():
        rate = results[name]["rate"] = statistics.median(results[name]["rates"])
        results[name]["compile_seconds"] = first["seconds"] - first["items"] / rate
    return results
