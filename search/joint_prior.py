"""The bowl of a joint search, whose coordinates are the rates, the weight decays and the other knobs searched."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy.linalg import block_diag

from dropout_decay.schedules.schedule import Stage
from dropout_decay.schedules.space import Space, on_search_scale
from dropout_decay.search.belief import Floats, Prior

# Depths beside the rates', per squared change of: the logarithm of the learning rate; a static weight decay's
# square root, over that of the highest in reach; any other knob itself. docs/sampler.md says how they were chosen.
_DEPTHS = {"lr": 0.05, "ramp": 0.01, "embedding": 0.005, "attention": 0.005, "warmup": 0.3, "cooldown": 0.2}
_DECAY_DEPTH = 1.2
# Weight decay stands in for dropout, and a higher learning rate makes the same decay act faster.
_DECAY_WITH_RATES, _DECAY_WITH_LR = 0.35, 0.35
_DECAY_SPREAD = 2.0  # over the rates': no formula says where its bottom lies
_LEVEL_SPREAD = 1.7  # over that of a search of rates alone: the formula knows nothing of the other knobs
_SHARE_OF_RANGE = 0.3  # the standard deviation of another knob's bottom


class JointPrior(Prior):
    roughness = 2.5

    def __init__(self, space: Space, stages: Sequence[Stage], start: Mapping[str, float]) -> None:
        super().__init__(space.schedule("start", start, stages).dropout)
        self._space, self._stages, decay = space, stages, space.knobs.weight_decay
        self._highest_decay = (decay and decay.scale * decay.chosen.reach(stages).high) or 1.0
        knobs, by_stage, n_stages = space.knobs.searched, self.curvature, len(stages)

        widths = [on_search_scale(name, high) - on_search_scale(name, low) for name, (low, high) in knobs.items()]
        decay_spreads = [_DECAY_SPREAD * self.bottom_spread] if decay else []
        self.bottom_spread[:, 0] *= _LEVEL_SPREAD
        self.bottom_spread = block_diag(self.bottom_spread, *decay_spreads, *np.multiply(_SHARE_OF_RANGE, widths))

        if decay:
            across = _DECAY_WITH_RATES * _DECAY_DEPTH**0.5
            self.curvature = np.kron([[1, across], [across, _DECAY_DEPTH]], by_stage)
        self.curvature = block_diag(self.curvature, np.diag([_DEPTHS[name] for name in knobs]))
        if decay and "lr" in knobs:
            lr, decays = 2 * n_stages + list(knobs).index("lr"), slice(n_stages, 2 * n_stages)
            across_stages = _DECAY_WITH_LR * (_DECAY_DEPTH * _DEPTHS["lr"]) ** 0.5 * by_stage.sum(0)
            self.curvature[lr, decays] = self.curvature[decays, lr] = across_stages
        self.start = self.points([start])[0]

    def points(self, trials: Iterable[Mapping[str, float]]) -> Floats:
        """[trials, coordinates]"""
        rows, knobs = [], self._space.knobs.searched
        for values in trials:
            schedule = self._space.schedule("candidate", values, self._stages)
            decays = [math.sqrt(decay / self._highest_decay) for decay in schedule.weight_decay or ()]
            rows.append([*schedule.dropout, *decays, *(on_search_scale(name, values[name]) for name in knobs)])
        return np.reshape(rows, (-1, len(self.curvature)))
