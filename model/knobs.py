"""A schedule's value for each knob at each step of a stage."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.schedules.steps import ramped_rate, share_of_peak_lr


class StageKnobs(NamedTuple):
    dropout: NDArray[np.float64]  # [kinds of site, steps]
    lr: NDArray[np.float64]
    weight_decay: NDArray[np.float64]


def stage_knobs(schedule: Schedule, protocol: Protocol, stage: int) -> StageKnobs:
    n_steps = protocol.stage_steps
    midpoints = np.arange(n_steps) + 0.5
    means = [schedule.dropout[stage] * share for share in schedule.sites]
    dropout = np.array([ramped_rate(mean, schedule.ramp, midpoints, n_steps) for mean in means])

    elapsed = (stage * n_steps + midpoints) / protocol.n_steps
    share_of_peak = np.full(n_steps, share_of_peak_lr(schedule, elapsed, np.minimum))
    decay = protocol.weight_decay if schedule.weight_decay is None else schedule.weight_decay[stage]
    return StageKnobs(dropout, (schedule.lr or protocol.lr) * share_of_peak, np.full(n_steps, decay))
