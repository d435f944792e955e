"""Paired comparisons over seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

lazy from scipy.special import stdtrit

CONFIDENCE = 0.95
LEAST_GAIN = 0.01
BETTER, WORSE, NO_EFFECT, TOO_FEW, DIVERGED = "better", "worse", "no effect", "too few seeds", "a run diverged"
_FIRST_LOOK = 4
_USUAL_SD = 0.01  # nats, of a paired gain; for when one seed shows none
_MOST_SEEDS_ADVISED = 1000


def mean_and_sd(values: Sequence[float]) -> tuple[float, float]:
    """The sample deviation is NaN for one value, or if a run diverged."""
    if not all(map(math.isfinite, values)):
        return sum(values) / len(values), math.nan
    return fmean(values), stdev(values) if len(values) > 1 else math.nan


def paired_wins(control: Sequence[float], candidate: Sequence[float]) -> int:
    return sum(ours < theirs for theirs, ours in zip(control, candidate, strict=True))


def planned_looks(most_seeds: int) -> list[int]:
    """The numbers of seeds at which `--seeds auto` may stop. Each gets an equal share of the 5% of errors."""
    doubling = (_FIRST_LOOK << power for power in range(most_seeds.bit_length()))
    return [*(count for count in doubling if count < most_seeds), most_seeds]


def margin_per_sd(n_seeds: int, n_looks: int = 1) -> float:
    """Half of Student's interval, with Bonferroni's correction for the looks. It is NaN for one seed."""
    return float(stdtrit(n_seeds - 1, 1 - (1 - CONFIDENCE) / n_looks / 2)) / math.sqrt(n_seeds)


def verdict_of(gain: float, margin: float, least_gain: float) -> str:
    if not math.isfinite(gain):
        return DIVERGED
    if abs(gain) > margin:
        return BETTER if gain > 0 else WORSE
    return NO_EFFECT if abs(gain) + margin < least_gain else TOO_FEW


@dataclass(frozen=True)
class PairedGain:
    """The control's loss less the candidate's."""

    gain: float
    low: float
    high: float
    wins: int
    seeds: int
    verdict: str
    seeds_needed: int | None


def paired_gain(
    control: Sequence[float], candidate: Sequence[float], n_looks: int = 1, least_gain: float = LEAST_GAIN
) -> PairedGain:
    n_seeds, needed = len(control), None
    gain, sd = mean_and_sd([theirs - ours for theirs, ours in zip(control, candidate, strict=True)])
    margin = margin_per_sd(n_seeds, n_looks) * sd
    if (verdict := verdict_of(gain, margin, least_gain)) == TOO_FEW:
        spread, counts = _USUAL_SD if math.isnan(sd) else sd, range(max(3, n_seeds + 1), _MOST_SEEDS_ADVISED)
        settling = (n for n in counts if verdict_of(gain, margin_per_sd(n, n_looks) * spread, least_gain) != TOO_FEW)
        needed = next(settling, max(_MOST_SEEDS_ADVISED, n_seeds + 1))
    return PairedGain(gain, gain - margin, gain + margin, paired_wins(control, candidate), n_seeds, verdict, needed)
