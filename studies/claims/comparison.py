"""A claim: one schedule against its controls, on seeds and validation tokens on which nothing was chosen."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from statistics import fmean

from dropout_decay.model.protocol import unused_seeds
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.cell import Cell
from dropout_decay.search.runs.rows import ClaimRow, Comparison, Novelty
from dropout_decay.search.runs.runner import Program, Request
from dropout_decay.studies.claims.statistics import paired_gain
from dropout_decay.studies.config.study import HoldoutSettings

_FIRST_SPARE_SEED = 2001


def fresh_seeds(settings: HoldoutSettings, used: Collection[int]) -> tuple[list[int], list[int]]:
    """Seeds for choosing a static rate, and those for the claim, with spares in place of any that were used."""
    count = settings.selection_seeds
    spare = unused_seeds(count + len(settings.seeds), _FIRST_SPARE_SEED, {*used, *settings.seeds})
    return spare[:count], [spare.pop(count) if seed in used else seed for seed in settings.seeds]


def compare(
    cell: Cell, schedules: Mapping[str, Schedule], seeds: Sequence[int], novelty: Novelty | None = None
) -> Program[ClaimRow]:
    """The first of `schedules` against each of the others."""
    request = Request(cell, [replace(schedule, name=name) for name, schedule in schedules.items()], seeds, "claim")
    (trained,) = yield [request]
    candidate, *controls = ([losses.claim for losses in by_seed] for by_seed in trained)
    comparisons = [
        Comparison(
            corpus=cell.corpus_record.name,
            model=cell.model_name,
            control=schedule.name,
            control_dropout=schedule.dropout,
            control_loss=fmean(control),
            loss=fmean(candidate),
            **asdict(paired),
            gain_bits_per_byte=paired.gain * cell.bits_per_byte_per_nat(claim=True),
            verdict=paired.verdict,
            is_holdout=bool(novelty and novelty.is_holdout),
        )
        for schedule, control in zip(request.schedules[1:], controls, strict=True)
        for paired in [paired_gain(control, candidate)]
    ]
    return ClaimRow(0, 0, cell.key, dict(zip(schedules, request.ids(), strict=True)), comparisons, novelty)
