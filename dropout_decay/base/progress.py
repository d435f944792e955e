"""Progress on stderr, with an estimate of the time left."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress
from rich.console import Console
from rich.markup import escape

_SECONDS_BETWEEN_LOG_LINES = 30


class Progress:
    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._next_log_line = 0.0
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=120,
            redirect_stdout=False,
        )
        self._bar.add_task("", total=0)
        (self._task,) = self._bar.tasks

    @staticmethod
    def notify(message: str) -> None:
        Console(stderr=True).print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)

    @property
    def work_done(self) -> float:
        return self._task.completed

    @property
    def share_done(self) -> float:
        return self._task.percentage / 100

    @property
    def seconds_left(self) -> float | None:
        speed = self._task.speed
        return max(0.0, self._task.remaining or 0) / speed if speed else None

    def expect(self, work: float) -> None:
        # Not through `update`, which forgets the speed so far whenever the total changes.
        self._task.total = (self._task.total or 0) + work
        self._task.finished_time = None

    def found_done(self, work: float) -> None:
        """Before a resume. It counts towards the share, but says nothing of the speed."""
        self._task.completed += work

    @contextmanager
    def showing(self, label: str) -> Iterator[None]:
        self._task.description, self._next_log_line = label, 0.0  # at the first step, when the work left is known
        if self._console.is_terminal:
            self._bar.start()
        try:
            yield
        finally:
            self._task.description = ""
            if self._console.is_terminal:
                self._bar.stop()

    def advance(self, work: float) -> None:
        self._bar.advance(self._task.id, work)
        if self._task.description and not self._console.is_terminal and time.monotonic() > self._next_log_line:
            self._log()

    def _log(self) -> None:
        self._next_log_line = time.monotonic() + _SECONDS_BETWEEN_LOG_LINES
        left = f", about {timedelta(seconds=round(seconds))} left" if (seconds := self.seconds_left) else ""
        self.notify(f"{self._task.description}: job {self.share_done:.0%} done{left}")


_QUIET_SECONDS = 1.5


@contextmanager
def token_progress(name: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar that appears only if the work turns out to be slow."""
    console = Console(stderr=True)
    bar = progress.Progress(console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(f"Tokenizing {escape(name)}", total=total)
    show_from = time.monotonic() + _QUIET_SECONDS

    def advance(tokens: int) -> None:
        bar.advance(task, tokens)
        if console.is_interactive and time.monotonic() > show_from:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
