"""Progress on standard error: a live bar in a terminal, and a few plain lines anywhere else."""

import time
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from gpudrop.cli import terminal

_PLAIN_LINES = 10
_BAR_WIDTH = 60
_SLOW_MEGABYTES = 4  # less data is read before a bar could be seen


class Meter:
    """It shows nothing before `start`, so that a refusal stands alone."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._live = Live(console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._total = self._before = self._lines = 0
        self._began = time.perf_counter()

    @property
    def started(self) -> bool:
        return self._total > 0

    def start(self, total: int, before: int = 0) -> None:
        """`before` of the `total` were done already."""
        self._total, self._before, self._began = total, before, time.perf_counter()
        self._lines = before * _PLAIN_LINES // max(total, 1)
        if self._live.console.is_interactive:
            self._live.start()

    def show(self, done: int, figures: str = "") -> None:
        elapsed = time.perf_counter() - self._began
        left = _duration(elapsed / (done - self._before) * (self._total - done))
        place = f"{self._unit} {done:,}/{self._total:,}  {left} left"
        if self._live.is_started:
            self._live.update(Group(Text(place), Text(figures), ProgressBar(self._total, done, _BAR_WIDTH)))
        elif (due := done * _PLAIN_LINES // self._total) > self._lines:
            self._lines = due
            terminal.note(f"{place}  {figures}".rstrip())

    def stop(self) -> None:
        self._live.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class ReadingMeter(Meter):
    def __init__(self) -> None:
        super().__init__("Reading MB")

    def show_bytes(self, done: int, total: int) -> None:
        if total >> 20 < _SLOW_MEGABYTES:
            return
        if not done:
            self.start(total >> 20)
        elif done >> 20:
            self.show(done >> 20)


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
