"""What claims add up to: the hardest control, and a candidate's gain pooled over cells."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from dropout_decay.search.runs.rows import ClaimRow, Comparison, RunRow
from dropout_decay.studies.claims.statistics import BETTER, DIVERGED, WORSE, mean_and_sd, verdict_of

POOLED = "pooled"


def hardest(comparisons: Iterable[Comparison]) -> Comparison:
    """Among the controls. A candidate is better only if it is better than each, which needs no further correction."""
    controls = (of for of in comparisons if not of.is_head_to_head)
    return min(controls, key=lambda of: (of.verdict != WORSE, of.verdict != DIVERGED, of.verdict == BETTER, of.gain))


@dataclass(frozen=True)
class GainSplit:
    """A recipe's gain over the best static rate under the protocol's own optimizer, in nats."""

    total: float
    from_optimizer: float
    """What tuning its other knobs gives to a static rate."""
    from_scheduling: float
    """What the recipe adds to that."""


def split_gain(claim: ClaimRow, runs: Mapping[str, RunRow]) -> GainSplit | None:
    if not claim.runs.keys() >= {"best_static", "tuned_static"}:
        return None
    names = "best_static", "tuned_static", claim.comparisons[0].candidate
    plain, tuned, own = (fmean(runs[key].losses.claim for key in claim.runs[name]) for name in names)
    return GainSplit(plain - own, plain - tuned, tuned - own)


def by_candidate(claims: Iterable[ClaimRow]) -> dict[str, list[ClaimRow]]:
    grouped: dict[str, list[ClaimRow]] = {}
    for claim in claims:
        grouped.setdefault(claim.candidate_key, []).append(claim)
    return grouped


def one_for_each_cell(claims: Iterable[ClaimRow]) -> list[ClaimRow]:
    """That with the most seeds, and the first of those, so that trying other seeds cannot replace a result."""
    chosen: dict[str, ClaimRow] = {}
    for claim in claims:
        chosen[claim.cell] = max(chosen.get(claim.cell, claim), claim, key=lambda of: len(of.seeds))
    return list(chosen.values())


def _pool(claims: Sequence[ClaimRow], parts: Sequence[Comparison], runs: Mapping[str, RunRow]) -> Comparison:
    means = ("control_loss", "loss", "gain", "gain_bits_per_byte", "low", "high")
    numbers = {name: sum(getattr(of, name) for of in parts) / len(parts) for name in means}
    gain, margin = numbers["gain"], numbers["high"] - numbers["gain"]
    # Cells may share their noise, so they are averaged seed by seed. Otherwise the mean margin is a safe one.
    if len({tuple(claim.seeds) for claim in claims}) == 1 and math.isfinite(gain):
        factors = [claim.margin_per_sd or math.nan for claim in claims]
        by_cell = [
            [runs[theirs].losses.claim - runs[ours].losses.claim for ours, theirs in zip(*ids, strict=True)]
            for claim, of in zip(claims, parts, strict=True)
            for ids in [(claim.runs[of.candidate], claim.runs[of.control])]
        ]
        if all(map(math.isfinite, factors)):
            margin = max(factors) * mean_and_sd(list(map(fmean, zip(*by_cell, strict=True))))[1]
    return replace(
        parts[0],
        **numbers | {"low": gain - margin, "high": gain + margin},  # type: ignore[arg-type]
        corpus=POOLED,
        model=f"{len(parts)} cells",
        cell=POOLED,
        control_dropout=(),
        wins=sum(of.wins for of in parts),
        seeds=sum(of.seeds for of in parts),
        verdict=verdict_of(gain, margin, min(claim.least_gain for claim in claims)),
        is_holdout=all(of.is_holdout for of in parts),
        attempt=max(of.attempt for of in parts),
        seeds_needed=None,
    )


def pooled_gains(claims: Iterable[ClaimRow], runs: Mapping[str, RunRow]) -> list[Comparison]:
    """One candidate's mean gain over each control that all its cells have. With one cell there is none."""
    chosen = one_for_each_cell(claims)
    by_control = [{of.control: of for of in claim.comparisons} for claim in chosen]
    shared = [name for name in by_control[0] if all(name in of for of in by_control)] if len(chosen) > 1 else []
    return [_pool(chosen, [of[name] for of in by_control], runs) for name in shared]
