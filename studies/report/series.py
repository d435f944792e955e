"""A folder's finished runs, gathered by cell and schedule."""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple, Self

from dropout_decay.schedules.schedule import Schedule, Stage
from dropout_decay.search.ledger import Ledger
from dropout_decay.search.results import Row, result_rows, trace_rows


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
class CellRuns:
    name: str
    corpus: str
    stages: list[Stage]
    protocol: Mapping[str, Any]
    """Empty for a cell that a user's own function trained."""
    series: list[Series]

    def with_role(self, *roles: str) -> list[Series]:
        return [of for of in self.series if of.role in roles]


def _stages(rows: Sequence[Row]) -> list[Stage]:
    return [
        Stage(
            row["params"],
            row["unique_tokens"],
            row["sampled_tokens"],
            row["stage"],
            len(rows),
            row["difficulty"] if row["difficulty"] is not None and math.isfinite(row["difficulty"]) else None,
        )
        for row in rows
    ]


def _by_run(rows: Iterable[Row]) -> dict[tuple[str, int, int], list[Row]]:
    grouped: dict[tuple[str, int, int], list[Row]] = {}
    for row in rows:
        grouped.setdefault((row["cell"], row["run"], row["seed"]), []).append(row)
    return grouped


def read_cells(ledger: Ledger) -> list[CellRuns]:
    runs, traces = _by_run(result_rows(ledger)), _by_run(trace_rows(ledger))
    protocols = {cell["name"]: cell.get("protocol", {}) for cell in ledger.facts("cell").values()}
    cells: dict[str, CellRuns] = {}
    series: dict[tuple[str, int], Series] = {}
    uses: Counter[tuple[str, str, str]] = Counter()
    for (name, number, seed), rows in runs.items():
        last, protocol = rows[-1], protocols[name]
        if name not in cells:
            cells[name] = CellRuns(name, last["corpus"], _stages(rows), protocol, [])
        if (name, number) not in series:
            schedule, role = Schedule(last["schedule"], **json.loads(last["definition"])), last["role"]
            uses[name, role, schedule.name] += 1
            count = uses[name, role, schedule.name]
            series[name, number] = Series(schedule, role, schedule.name + (f" ({count})" if count > 1 else ""))
            cells[name].series.append(series[name, number])
        tokens_per_step = protocol.get("batch_size", 0) * protocol.get("block_size", 0)
        trace = traces.get((name, number, seed), []) if tokens_per_step else []
        series[name, number].runs[seed] = SeedRun(
            [Point(row["sampled_tokens"], row["val_loss"], row["train_loss"]) for row in rows],
            last["claim_loss"],
            [Point(row["step"] * tokens_per_step, row["val_loss"], row["train_loss"]) for row in trace],
        )
    return [cells[name] for name in protocols if name in cells]
