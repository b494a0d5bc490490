"""A progress bar on a terminal, and a plain line now and then anywhere else."""

import sys
import time

from tqdm import tqdm

from common.base import console

LINE_SECONDS = 15


class Progress:
    def __init__(self, step: int, total: int, unit: str):
        self._total, self._unit = total, unit
        self._last_line = -float("inf")
        self._first: tuple[int, float] | None = None  # The pace counts from after compilation.
        self._bar = tqdm(
            total=total,
            initial=step,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            dynamic_ncols=True,
            disable=not sys.stderr.isatty(),
        )

    def update(self, step: int, loss: float, per_second: float) -> None:
        now = time.monotonic()
        text = f"step {step}/{self._total}  loss {loss:.3f}"
        if self._first is None:
            self._first = step, now
        else:
            left = (self._total - step) * (now - self._first[1]) / (step - self._first[0])
            text += f"  {per_second:,.0f} {self._unit}/s  {tqdm.format_interval(left)} left"
        if not self._bar.disable:
            self._bar.n = step
            self._bar.set_description_str(text)
        elif now - self._last_line >= LINE_SECONDS or step == self._total:
            console.say(text)
            self._last_line = now

    def close(self) -> None:
        self._bar.close()
