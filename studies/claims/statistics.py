"""Paired comparisons over seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

CONFIDENCE = 0.95


def mean_and_sd(values: Sequence[float]) -> tuple[float, float]:
    """The sample deviation is NaN for one value, or if a run diverged."""
    if not all(map(math.isfinite, values)):
        return sum(values) / len(values), math.nan
    return fmean(values), stdev(values) if len(values) > 1 else math.nan


def paired_wins(control: Sequence[float], candidate: Sequence[float]) -> int:
    return sum(ours < theirs for theirs, ours in zip(control, candidate, strict=True))


@dataclass(frozen=True)
class PairedGain:
    """The control's loss less the candidate's, with Student's t interval."""

    gain: float
    low: float
    high: float
    wins: int
    seeds: int

    @property
    def verdict(self) -> str:
        if not math.isfinite(self.gain):
            return "a run diverged"
        if self.low > 0:
            return "better"
        return "worse" if self.high < 0 else "no evidence of a gain"


def paired_gain(control: Sequence[float], candidate: Sequence[float]) -> PairedGain:
    from scipy.special import stdtrit

    gain, sd = mean_and_sd([theirs - ours for theirs, ours in zip(control, candidate, strict=True)])
    margin = float(stdtrit(len(control) - 1, (1 + CONFIDENCE) / 2)) * sd / math.sqrt(len(control))
    return PairedGain(gain, gain - margin, gain + margin, paired_wins(control, candidate), len(control))
