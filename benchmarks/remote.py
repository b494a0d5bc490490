"""What 20 ms of round trip costs --remote, with the two ends in network namespaces."""

import json
import statistics
import tempfile
from pathlib import Path

from benchmarks import whole_runs
from tools.network import NoNamespaces, two_hosts

DELAYS = {9000: 0.0, 9001: 0.02}  # Both go through the same relay.


def main() -> None:
    rates: dict[int, list[float]] = {port: [] for port in DELAYS}
    with two_hosts() as (laptop, desktop), tempfile.TemporaryDirectory() as folder:
        desktop.python("-m", "common.worker").stdout.readline()
        for port, delay in DELAYS.items():
            ends = f"{desktop.address}:{port}", "127.0.0.1:2222"
            desktop.python("-m", "tools.relay", *ends, delay).stdout.readline()
        for port in [*DELAYS, *reversed(DELAYS)]:
            flags = [f"--remote={desktop.address}:{port}", f"--model_dir={folder}", "--clean"]
            # The default model and schedule, stopped early.
            flags += ["--data=builtin", "--max_minutes=0.5"]
            training = laptop.python("-m", "recipes.shakespeare", *flags)
            log = training.communicate()[1]
            if training.returncode:
                raise SystemExit(log)
            timings = json.loads(Path(folder, "results.json").read_text())["timings"]
            rates[port].append(timings["chars_per_second"])
            print(
                f"{DELAYS[port] * 1000:2.0f} ms added: {rates[port][-1]:,.0f} chars/s", flush=True
            )
    direct, delayed = map(statistics.mean, rates.values())
    print(f"Kept {delayed / direct:.0%} of the throughput.")
    by_delay = {DELAYS[port]: found for port, found in rates.items()}
    whole_runs.save("remote", {"chars_per_second": by_delay, "kept": delayed / direct})


if __name__ == "__main__":
    try:
        main()
    except NoNamespaces as reason:
        raise SystemExit(f"Error: {reason}") from None
