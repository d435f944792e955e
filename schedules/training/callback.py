"""What the callbacks for trainers have in common."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from dropout_decay.base.errors import InputError, suggestion
from dropout_decay.schedules.timeline import Counts, Timeline, one_or_each, whole
from dropout_decay.schedules.training.plan import ScheduleSource
from dropout_decay.schedules.training.scheduler import DropoutScheduler

if TYPE_CHECKING:
    from torch import nn

LOG_KEY = "dropout"
# The trainer owns the optimizer.
_OPTIONS = [
    name
    for name, parameter in inspect.signature(DropoutScheduler).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name != "optimizer"
]


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which is not installed. Run: pip install 'dropout-decay[{extra}]'",
            name=error.name,
        ) from error


class SchedulingCallback:
    """Follows the trainer's own count of steps, so that accumulation and a resume need no bookkeeping."""

    def __init__(self, schedule: ScheduleSource, stage_steps: Counts, **options: Any) -> None:
        for name in options:
            if name not in _OPTIONS:
                raise InputError(f"unknown option {name!r}. {suggestion(name, _OPTIONS)}")
        self._schedule, self._stage_steps, self._options = schedule, one_or_each("stage_steps", stage_steps), options
        self._reported: int | None = None
        self.scheduler: DropoutScheduler | None = None
        """Made when training starts."""

    def report(self, unique_tokens: int) -> None:
        """Give a stream's size so far, the same on every rank."""
        if self.scheduler:
            self.scheduler.report(unique_tokens)
        self._reported = whole("unique_tokens", unique_tokens)

    def check_follows(self, prefixes: Timeline) -> None:
        """Rates may change more often than the prefix does, but a formula's stages are the prefixes'."""
        assert self.scheduler
        own = Timeline(self._stage_steps, None if self.scheduler.stream_size else len(self.scheduler.schedule.dropout))
        is_for_prefixes = "unique_tokens" in self._options and not self.scheduler.stream_size
        if own.lengths != prefixes.lengths and (is_for_prefixes or own.n_steps > prefixes.n_steps):
            raise InputError(
                f"The DropoutCallback's stages have {list(own.lengths)} steps, but the prefixes' have "
                f"{list(prefixes.lengths)}. Give both the same stage_steps."
            )

    def _start(self, model: nn.Module) -> None:
        self.scheduler = DropoutScheduler(model, self._schedule, self._stage_steps, **self._options)
        if self._reported:
            self.scheduler.report(self._reported)

    def _seek(self, step: int) -> float:
        assert self.scheduler
        self.scheduler.seek(step)
        return self.scheduler.rate
