"""Shows a progress bar in a terminal or a notebook. A log gets a plain line every few seconds."""

import html
import sys
import time

from tqdm import tqdm

from common.base import console

LINE_SECONDS = 15


class Progress:
    def __init__(self, step: int, total: int, unit: str):
        self._total, self._unit = total, unit
        self._last_line = -float("inf")
        self._first: tuple[int, float] | None = None  # The time left counts from after compilation.
        self._cell = _NotebookBar(step, total) if console.in_notebook() else None
        self._bar = tqdm(
            total=total,
            initial=step,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            dynamic_ncols=True,
            disable=bool(self._cell) or not sys.stderr.isatty(),
        )

    def update(self, step: int, loss: float, per_second: float) -> None:
        now = time.monotonic()
        text = f"step {step}/{self._total}  loss {loss:.3f}"
        if self._first is None:
            self._first = step, now
        else:
            left = (self._total - step) * (now - self._first[1]) / max(step - self._first[0], 1)
            text += f"  {per_second:,.0f} {self._unit}/s  {tqdm.format_interval(left)} left"
        if self._cell:
            self._cell.draw(step, text)
        elif not self._bar.disable:
            self._bar.n = step
            with console.unless_gone():
                self._bar.set_description_str(text)
        elif now - self._last_line >= LINE_SECONDS or step == self._total:
            console.say(text)
            self._last_line = now

    def close(self) -> None:
        with console.unless_gone():
            self._bar.close()


class _NotebookBar:
    """A notebook output that is updated in place. tqdm would need ipywidgets for that."""

    def __init__(self, step: int, total: int):
        from IPython.display import display

        self._total = total
        self._output = display(self._mime_bundle(step, "compiling"), raw=True, display_id=True)

    def draw(self, step: int, text: str) -> None:
        self._output.update(self._mime_bundle(step, text), raw=True)

    def _mime_bundle(self, step: int, text: str) -> dict[str, str]:
        bar = f'<progress value="{step}" max="{self._total}"></progress>'
        return {"text/plain": text, "text/html": f"{bar} <code>{html.escape(text)}</code>"}
