"""The CPU time of --mode=predict and of --explain, on many copies of Adult's test rows.

python -m benchmarks.table_predictions ADULT_FOLDER ROWS [EARLIER_CHECKOUT]

The folder holds adult.data and adult.test. Each checkout predicts with its own default model. The
time per row leaves out start-up, which is the time for a file of 100 rows.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import whole_runs


def cpu_seconds(checkout: str, *flags: str) -> float:
    before, command = os.times(), [sys.executable, "-m", "recipes.census", *flags]
    subprocess.run(command, cwd=checkout, stdout=subprocess.DEVNULL, check=True)
    return sum(os.times()[2:4]) - sum(before[2:4])  # The user and system time of children.


def measure(adult: Path, rows: int, checkout: str, explain: bool) -> dict[str, float]:
    lines = [line for line in (adult / "adult.test").read_text().splitlines() if "," in line]
    with tempfile.TemporaryDirectory() as scratch:
        run, table = f"--model_dir={scratch}/run", Path(scratch, "rows.csv")
        cpu_seconds(checkout, run, f"--data={adult}", "--train_steps=50")

        def seconds(count: int, *flags: str) -> float:
            table.write_text("\n".join(itertools.islice(itertools.cycle(lines), count)))
            return cpu_seconds(checkout, run, "--mode=predict", f"--data={table}", *flags)

        start = seconds(100)
        report = {"start_seconds": start, "us_per_row": (seconds(rows) - start) / rows * 1e6}
        if explain:
            explained = seconds(rows // 4, "--explain=2") - start
            report["explain_us_per_row"] = explained / (rows // 4) * 1e6
    return report


if __name__ == "__main__":
    adult, rows, checkouts = Path(sys.argv[1]).absolute(), int(sys.argv[2]), [".", *sys.argv[3:]]
    reports = {each: measure(adult, rows, each, explain=each == ".") for each in checkouts}
    print(reports)
    whole_runs.save("table_predictions", reports)
