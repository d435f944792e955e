"""How a schedule's knobs move from step to step.

A step is given by its midpoint, as one number or as an array of them. Stored cache keys depend on every bit of
the results, so the order of the arithmetic must stay.
"""

from collections.abc import Callable
from typing import Any

from dropout_decay.schedules.schedule import HIGHEST_RATE, Schedule


def ramped_rate(mean: float, ramp: float, midpoint: Any, stage_steps: int) -> Any:
    # A high rate climbs less, so that it keeps its mean without passing the highest rate.
    reach = min(max(HIGHEST_RATE - mean, 0), mean)
    return mean + ramp * reach * (2 * midpoint / stage_steps - 1)


def share_of_peak_lr(schedule: Schedule, elapsed: Any, minimum: Callable[[Any, Any], Any] = min) -> Any:
    """`elapsed` is the share of the run that is done."""
    share = 1.0
    for distance, length in ((elapsed, schedule.warmup), (1 - elapsed, schedule.cooldown)):
        if length:
            share = minimum(share, distance / length)
    return share
