"""A schedule's value for each knob at each step of a stage."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.schedule import HIGHEST_RATE, Schedule


class StageKnobs(NamedTuple):
    dropout: NDArray[np.float64]  # [kinds of site, steps]
    lr: NDArray[np.float64]
    weight_decay: NDArray[np.float64]


def stage_knobs(schedule: Schedule, protocol: Protocol, stage: int) -> StageKnobs:
    n_steps = protocol.stage_steps
    midpoints = np.arange(n_steps) + 0.5
    means = schedule.dropout[stage] * np.array(schedule.sites)[:, None]
    # A high rate climbs less, so that it keeps its mean without passing the highest rate.
    reach = np.clip(HIGHEST_RATE - means, 0, means)
    dropout = means + schedule.ramp * reach * (2 * midpoints / n_steps - 1)

    elapsed = (stage * n_steps + midpoints) / protocol.n_steps
    share_of_peak = np.ones(n_steps)
    for distance, length in ((elapsed, schedule.warmup), (1 - elapsed, schedule.cooldown)):
        if length:
            share_of_peak = np.minimum(share_of_peak, distance / length)
    decay = protocol.weight_decay if schedule.weight_decay is None else schedule.weight_decay[stage]
    return StageKnobs(dropout, (schedule.lr or protocol.lr) * share_of_peak, np.full(n_steps, decay))
