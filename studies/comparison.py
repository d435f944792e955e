"""A claim: one schedule against its controls, on seeds and validation tokens on which nothing was chosen."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean

from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.cell import Cell
from dropout_decay.search.leaders import unused_seeds
from dropout_decay.search.runner import Runner
from dropout_decay.studies.statistics import paired_gain
from dropout_decay.studies.study import HoldoutSettings

_FIRST_SPARE_SEED = 2001


@dataclass(frozen=True)
class Comparison:
    """`gain` is the control's final loss less the candidate's, in nats, with its 95% interval."""

    corpus: str
    model: str
    control: str
    control_dropout: tuple[float, ...]
    control_loss: float
    loss: float
    gain: float
    low: float
    high: float
    wins: int
    seeds: int
    gain_bits_per_byte: float
    verdict: str
    is_holdout: bool


def fresh_seeds(settings: HoldoutSettings, used: Collection[int]) -> tuple[list[int], list[int]]:
    """Seeds for choosing a static rate, and those for the claim, with spares in place of any that were used."""
    count = settings.selection_seeds
    spare = unused_seeds(count + len(settings.seeds), _FIRST_SPARE_SEED, {*used, *settings.seeds})
    return spare[:count], [spare.pop(count) if seed in used else seed for seed in settings.seeds]


def compare(
    runner: Runner, cell: Cell, schedules: Mapping[str, Schedule], seeds: Sequence[int], *, is_holdout: bool = False
) -> list[Comparison]:
    """The first of `schedules` against each of the others."""
    candidate, *controls = named = [replace(schedule, name=name) for name, schedule in schedules.items()]
    trained = runner.train(cell, named, seeds, "claim")
    claims = {schedule: [losses.claim for losses in by_seed] for schedule, by_seed in trained.items()}
    to_bits = cell.bits_per_byte_per_nat(claim=True)
    return [
        Comparison(
            corpus=cell.corpus_record.name,
            model=cell.model_name,
            control=control.name,
            control_dropout=control.dropout,
            control_loss=fmean(claims[control]),
            loss=fmean(claims[candidate]),
            **asdict(paired),
            gain_bits_per_byte=paired.gain * to_bits,
            verdict=paired.verdict,
            is_holdout=is_holdout,
        )
        for control in controls
        for paired in [paired_gain(claims[control], claims[candidate])]
    ]
