"""Time and memory up to the first training step, on data of the usual size and ten times that."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks import whole_runs
from common.base import errors, flags
from common.data.tables.synthetic import synthetic_census

# Tiny Shakespeare and Adult are so small that start-up hides their cost, so these are larger.
USUAL = {
    "shakespeare": (10_000_000, "characters"),
    "chatbot": (220_000, "pairs"),  # As in Cornell.
    "finetune": (20_000, "chats"),  # As in Code Alpaca.
    "census": (100_000, "rows"),
}


@dataclass(frozen=True)
class Settings(flags.Flags):
    """The benchmark."""

    only: str = flags.flag("", f"Some of {','.join(USUAL)}.")
    times: tuple[str, ...] = flags.flag((), "A multiple of the usual size, in place of 1 and 10.")


def sentences(count: int, length: int) -> Iterator[str]:
    """Yields sentences of `length` made-up words, whose frequencies follow Zipf's law."""
    random = np.random.default_rng(0)
    letters = list("etaoinshrdlcumwfgypb")
    words = np.array(["".join(random.choice(letters, 2 + i % 7)) for i in range(20_000)], object)
    for start in range(0, count, 10_000):
        ranks = len(words) ** random.random((min(10_000, count - start), length)) - 1
        yield from map(" ".join, words[ranks.astype(int)].tolist())


def write(name: str, size: int, path: Path) -> None:
    if name == "census":
        pyarrow.csv.write_csv(pa.table(synthetic_census(size)), path)
        return
    if name == "shakespeare":
        lines = sentences(size // 57, 10)
    elif name == "chatbot":
        turns = sentences(2 * size, 10)
        lines = (f"{prompt}\t{next(turns)}" for prompt in turns)
    else:
        pairs = zip(sentences(size, 20), sentences(size, 60), strict=True)
        lines = (json.dumps({"instruction": prompt, "output": reply}) for prompt, reply in pairs)
    with path.open("w") as file:
        file.writelines(f"{line}\n" for line in lines)


def until_the_first_step(name: str, data: Path, folder: Path) -> dict[str, float]:
    """`silence` is the longest time for which the recipe printed nothing."""
    command = [sys.executable, "-m", f"recipes.{name}", f"--data={data}", f"--model_dir={folder}"]
    times, log = [time.perf_counter()], ""
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    for line in process.stderr or ():
        times.append(time.perf_counter())
        log += line
        if line.startswith("step "):
            os.kill(process.pid, signal.SIGKILL)
            break
    else:
        raise SystemExit(log)
    usage = os.wait4(process.pid, 0)[2]
    return {
        "file_mb": data.stat().st_size / 1e6,
        "seconds": times[-1] - times[0],
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "silence": np.diff(times).max(),
        "peak_mb": usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3),
    }


def main() -> None:
    settings = Settings(**flags.parse(Settings, sys.argv, __doc__))
    os.environ["RECIPES_CACHE_DIR"] = ""  # Otherwise only the first size would compile its step.
    report = {}
    for name in whole_runs.chosen(settings.only, USUAL):
        usual, unit = USUAL[name]
        for size in (int(usual * float(times)) for times in settings.times or (1, 10)):
            with tempfile.TemporaryDirectory() as scratch:
                data = Path(scratch, "data")
                with ProcessPoolExecutor(1) as other:  # Or the run would inherit our peak memory.
                    other.submit(write, name, size, data).result()
                measures = until_the_first_step(name, data, Path(scratch, "run"))
            report[title := f"{name}, {size:,} {unit}"] = measures
            print(title, *(f"{key} {n:,.0f}" for key, n in measures.items()), sep="  ", flush=True)
    whole_runs.save("scale", report)


if __name__ == "__main__":
    with errors.reported():
        main()
