"""A claim: a candidate against its controls, on seeds and validation tokens on which nothing was chosen."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import NamedTuple

from dropout_decay.base.files import content_hash
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.cell import Cell
from dropout_decay.search.runs.rows import ClaimRow, Comparison, Novelty
from dropout_decay.search.runs.runner import Program, Request, Runner
from dropout_decay.studies.claims.seeds import ClaimSeeds
from dropout_decay.studies.claims.statistics import TOO_FEW, margin_per_sd, paired_gain
from dropout_decay.studies.claims.summary import hardest


class Contest(NamedTuple):
    """One candidate in one cell. Its schedules are known by their names."""

    key: str
    candidate: Schedule
    controls: Sequence[Schedule]
    rivals: Sequence[Schedule] = ()
    """The other candidates that it meets head to head."""
    baselines: Sequence[Schedule] = ()
    """Trained on the same seeds, but not compared."""
    novelty: Novelty | None = None

    @property
    def schedules(self) -> list[Schedule]:
        return [self.candidate, *self.controls, *self.rivals, *self.baselines]


def _claim(
    cell: Cell, name: str, contest: Contest, seeds: ClaimSeeds, losses: Mapping[Schedule, list[float]]
) -> ClaimRow:
    ours, n_looks = losses[contest.candidate], len(seeds.looks)
    comparisons = [
        Comparison(
            corpus=cell.corpus_record.name,
            model=cell.model_name,
            control=other.name,
            control_dropout=other.dropout,
            control_loss=fmean(losses[other]),
            loss=fmean(ours),
            **asdict(paired),
            gain_bits_per_byte=paired.gain * cell.bits_per_byte_per_nat(claim=True),
            is_holdout=bool(contest.novelty and contest.novelty.is_holdout),
            candidate=contest.candidate.name,
            cell=name,
            attempt=seeds.attempts[contest.key, cell.key],
            is_head_to_head=other in contest.rivals,
        )
        for other in (*contest.controls, *contest.rivals)
        for paired in [paired_gain(losses[other], ours, n_looks, seeds.least_gain)]
    ]
    used = seeds.claim[: len(ours)]
    ids = Request(cell, contest.schedules, used, "claim").ids()
    runs = {schedule.name: of for schedule, of in zip(contest.schedules, ids, strict=True)}
    factor = margin_per_sd(len(used), n_looks)
    return ClaimRow(
        content_hash([contest.key, ids, n_looks, seeds.least_gain]),
        *(cell.key, contest.key, used, runs, comparisons, contest.novelty),
        margin_per_sd=None if math.isnan(factor) else factor,
        least_gain=seeds.least_gain,
    )


def _is_settled(claim: ClaimRow) -> bool:
    deciding = [hardest(claim.comparisons), *(of for of in claim.comparisons if of.is_head_to_head)]
    return all(of.verdict != TOO_FEW for of in deciding)


def compare(runner: Runner, cell: Cell, contests: Sequence[Contest], seeds: ClaimSeeds) -> Program[list[ClaimRow]]:
    """A claim for each contest, at the first of the planned looks at which all are settled."""
    schedules = list(dict.fromkeys(of for contest in contests for of in contest.schedules))
    losses: dict[Schedule, list[float]] = {schedule: [] for schedule in schedules}
    for start, stop in zip([0, *seeds.looks], seeds.looks, strict=False):
        runner.expect(cell, len(schedules) * (stop - start) * bool(start))
        (trained,) = yield [Request(cell, schedules, seeds.claim[start:stop], "claim")]
        for schedule, by_seed in zip(schedules, trained, strict=True):
            losses[schedule] += (of.claim for of in by_seed)
        claims = [_claim(cell, runner.register(cell), contest, seeds, losses) for contest in contests]
        if all(map(_is_settled, claims)):
            break
    return claims
