"""Anchor decays: a rate for each prefix."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean

from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.family import Family, Range, RateBounds
from dropout_decay.schedules.schedule import Schedule, Stage


class Anchors(Family):
    """Free rates, or a monotone decay: its first rate, then the share of its height that each stage keeps."""

    name = "anchors"
    sets_rates = True

    rate: RateBounds = (0.0, 0.7)
    monotone: bool = False

    def _names(self, stages: Sequence[Stage]) -> list[str]:
        later = "share" if self.monotone else "rate"
        return ["rate_1", *(f"{later}_{number}" for number in range(2, len(stages) + 1))]

    def ranges(self, stages: Sequence[Stage]) -> dict[str, Range]:
        return {name: Range(0, 1) if name.startswith("share") else Range(*self.rate) for name in self._names(stages)}

    def rates(self, values: Mapping[str, float], stages: Sequence[Stage]) -> list[float]:
        rates, lowest = [values[name] for name in self._names(stages)], self.rate[0]
        if self.monotone:
            for stage in range(1, len(rates)):
                rates[stage] = min(rates[stage - 1], lowest + (rates[stage - 1] - lowest) * rates[stage])
        return rates

    def nearest(self, rates: Sequence[float], stages: Sequence[Stage]) -> dict[str, float]:
        values = [Range(*self.rate).clip(rate) for rate in (_never_rising(rates) if self.monotone else rates)]
        if self.monotone:
            heights = [rate - self.rate[0] for rate in values]
            values[1:] = [later / earlier if earlier else 1.0 for earlier, later in pairwise(heights)]
        return dict(zip(self._names(stages), values, strict=True))


def _never_rising(rates: Sequence[float]) -> list[float]:
    """The nearest sequence that never rises: stretches that would rise share their mean."""
    stretches: list[list[float]] = []
    for rate in rates:
        stretches.append([rate])
        while len(stretches) > 1 and fmean(stretches[-2]) < fmean(stretches[-1]):
            stretches[-2:] = [stretches[-2] + stretches[-1]]
    return [fmean(stretch) for stretch in stretches for _ in stretch]


def parse_anchor_decay(text: str, caps: Sequence[int]) -> Schedule:
    """Read `NAME:CAP=RATE,CAP=RATE,...`, which must give each cap one rate."""
    name, _, listed = (part.strip() for part in text.rpartition(":"))
    try:
        pairs = (anchor.split("=") for anchor in listed.split(","))
        anchors = sorted((int(cap), float(rate)) for cap, rate in pairs)
    except ValueError:
        anchors = []
    if not name or not anchors:
        example = ",".join(f"{cap}=0.1" for cap in caps)
        raise InputError(f"{text!r} is not an anchor decay. Write NAME:CAP=RATE,..., such as mine:{example}.")
    if [cap for cap, _ in anchors] != list(caps):
        raise InputError(
            f"The anchors of {name} are at {[cap for cap, _ in anchors]}, but the caps are {list(caps)}. "
            "Give one rate for each of --stream-token-caps."
        )
    return Schedule(name, tuple(rate for _, rate in anchors))
