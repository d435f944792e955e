"""Which stage an optimizer step falls in."""

import operator
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from dropout_decay.base.errors import InputError

Counts = int | Iterable[int]


def whole(name: str, value: Any, least: int = 1) -> int:
    """`value` as a plain int. It may be written as 2e6, or come from numpy or torch."""
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return number


def one_or_each(name: str, given: Any) -> int | tuple[int, ...]:
    """One count, or a count for each stage."""
    if isinstance(given, str) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        return whole(name, given)
    if not (counts := tuple(whole(name, count) for count in given)):
        raise InputError(f"{name} is empty. Give a number for each stage.")
    return counts


class Timeline:
    """Steps and stages count from 0. With one length and no `n_stages`, the stages never end."""

    def __init__(self, stage_steps: Counts, n_stages: int | None = None) -> None:
        given = one_or_each("stage_steps", stage_steps)
        self.lengths = (given,) * (n_stages or 1) if isinstance(given, int) else given
        if n_stages not in (None, len(self.lengths)):
            raise InputError(
                f"There are {n_stages} stages, but stage_steps lists {len(self.lengths)}. "
                "Give one number, or one for each stage."
            )
        self.n_stages = n_stages if isinstance(given, int) else len(given)
        self._ends = list(accumulate(self.lengths))

    @property
    def n_steps(self) -> int:
        return self._ends[-1]

    def length(self, stage: int) -> int:
        return self.lengths[stage if self.n_stages else 0]

    def end(self, stage: int) -> int:
        return self._ends[stage] if self.n_stages else (stage + 1) * self.lengths[0]

    def stage_at(self, step: int) -> int:
        """Steps past the end stay in the last stage."""
        return min(bisect_right(self._ends, step), self.n_stages - 1) if self.n_stages else step // self.lengths[0]
