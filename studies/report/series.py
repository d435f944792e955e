"""A folder's finished runs, gathered by cell and schedule."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple, Self

from dropout_decay.model.protocol import Protocol
from dropout_decay.model.run import Losses, Run
from dropout_decay.schedules.schedule import Schedule, Stage
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.rows import CellRow


class Point(NamedTuple):
    tokens: int
    val_loss: float
    train_loss: float


@dataclass(frozen=True)
class SeedRun:
    stage_ends: list[Point]
    claim: float
    trace: list[Point]

    @property
    def final(self) -> float:
        return self.stage_ends[-1].val_loss


@dataclass(frozen=True, eq=False)
class Series:
    """One schedule in one role, on each seed that has finished."""

    schedule: Schedule
    role: str
    label: str
    """Its name, numbered if another schedule had that name first."""
    runs: dict[int, SeedRun] = field(default_factory=dict)

    def on(self, seeds: Collection[int]) -> Self:
        return replace(self, runs={seed: run for seed, run in self.runs.items() if seed in seeds})

    @cached_property
    def losses(self) -> dict[int, float]:
        """Final, on the half of the validation split that its role may use."""
        return {seed: run.claim if self.role == "claim" else run.final for seed, run in self.runs.items()}

    @cached_property
    def loss(self) -> float:
        mean = fmean(self.losses.values())
        return math.inf if math.isnan(mean) else mean

    @property
    def diverged(self) -> bool:
        return math.isinf(self.loss)

    def gains_over(self, control: Self) -> list[float]:
        """On each seed that both have."""
        return [control.losses[seed] - loss for seed, loss in self.losses.items() if seed in control.losses]


def ranked(series: Iterable[Series]) -> list[Series]:
    """Best first. Seeds differ by more than schedules do, so only the seeds that all have count, if there are any."""
    listed = list(series)
    common = set.intersection(*(set(of.runs) for of in listed)) if listed else set()
    return sorted(listed, key=lambda of: (of.diverged, (of.on(common) if common else of).loss))


def best_static(series: Iterable[Series]) -> Series | None:
    return next(iter(ranked(of for of in series if of.schedule.is_static and not of.diverged)), None)


@dataclass(frozen=True, eq=False)
class CellResults:
    name: str
    corpus: str
    stages: Sequence[Stage]
    protocol: Protocol | None
    """None for a cell that a user's own function trained."""
    series: list[Series] = field(default_factory=list)
    runs: dict[str, tuple[Run, SeedRun]] = field(default_factory=dict)
    """By id."""

    def with_role(self, *roles: str) -> list[Series]:
        return [of for of in self.series if of.role in roles]

    def paired_groups(self, role: str) -> dict[str, list[Series]]:
        """By name, the largest sets of schedules that share a seed. Any two in a set can be compared."""
        listed = self.with_role(role)
        seeds = sorted({seed for of in listed for seed in of.runs})
        on_seed = {seed: frozenset(of for of in listed if seed in of.runs) for seed in seeds}
        largest = [of for of in dict.fromkeys(on_seed.values()) if not any(of < other for other in on_seed.values())]
        groups = {}
        for group in largest:
            own = [seed for seed in seeds if on_seed[seed] <= group]
            name = self.name if len(largest) == 1 else f"{self.name}, seeds {' '.join(map(str, own))}"
            groups[name] = [of.on(own) for of in listed if of in group]
        return groups

    def series_of(self, name: str, role: str, ids: Sequence[str]) -> Series:
        """Of one schedule's runs."""
        schedule = replace(self.runs[ids[0]][0].schedule, name=name)
        return Series(schedule, role, name, {run.seed: points for run, points in map(self.runs.__getitem__, ids)})


def _points(cell: CellResults, losses: Losses) -> SeedRun:
    ends = map(Point, (stage.sampled_tokens for stage in cell.stages), losses.val, losses.train, strict=True)
    trace = [Point(step * cell.protocol.tokens_per_step, *of) for step, *of in losses.trace] if cell.protocol else []
    return SeedRun(list(ends), losses.claim, trace)


def read_cells(ledger: Ledger) -> dict[str, CellResults]:
    """By key, those with finished runs."""
    # In this order, so that each run has its cell even while a job is adding both.
    entries = ledger.entries()
    cells = {row.key: CellResults(row.name, row.corpus, row.stages, row.protocol) for row in ledger.all(CellRow)}
    series: dict[tuple[str, str, Schedule], Series] = {}
    uses: Counter[tuple[str, str, str]] = Counter()
    for key, role, run_id, run, losses in entries:
        cell, name = cells[key], run.schedule.name
        if (key, role, run.schedule) not in series:
            uses[key, role, name] += 1
            label = name if uses[key, role, name] == 1 else f"{name} ({uses[key, role, name]})"
            cell.series.append(series.setdefault((key, role, run.schedule), Series(run.schedule, role, label)))
        cell.runs[run_id] = run, (points := _points(cell, losses))
        series[key, role, run.schedule].runs[run.seed] = points
    return {key: cell for key, cell in cells.items() if cell.runs}
