"""A job's progress on stderr, with an estimate of the time left."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress
from rich.console import Console

from dropout_decay.model.protocol import Protocol

_SECONDS_BETWEEN_LOG_LINES = 30


class Progress:
    """Counts work in parameters × tokens, so that cells of different sizes share one estimate."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._total, self._label, self._next_log_line = 0.0, "", 0.0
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
        self._task = self._bar.add_task("", total=0)

    @staticmethod
    def notify(message: str) -> None:
        Console(stderr=True).print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def expect(self, protocol: Protocol, n_runs: float) -> None:
        """Add runs to the work ahead; a negative number takes away those that turned out to be done."""
        self._total += n_runs * protocol.n_steps * protocol.params * protocol.tokens_per_step
        self._bar.update(self._task, total=self._total)

    @contextmanager
    def showing(self, label: str) -> Iterator[None]:
        is_new, self._label = label != self._label, label
        self._bar.update(self._task, description=label)
        if self._console.is_terminal:
            with self._bar:
                yield
        else:
            if is_new:
                self._log()
            yield

    def advance(self, protocol: Protocol, n_run_steps: int) -> None:
        self._bar.advance(self._task, n_run_steps * protocol.params * protocol.tokens_per_step)
        if not self._console.is_terminal and time.monotonic() > self._next_log_line:
            self._log()

    def _log(self) -> None:
        self._next_log_line = time.monotonic() + _SECONDS_BETWEEN_LOG_LINES
        (task,) = self._bar.tasks
        left = f", about {timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
        self.notify(f"{self._label}: job {task.percentage:.0f}% done{left}")
