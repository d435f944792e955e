"""`--dry-run`: what a job would train, and a measured estimate of its time and memory."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from dropout_decay.base.errors import InputError
from dropout_decay.model.devices.engine import choose_engine
from dropout_decay.model.devices.timing import measure_cost
from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.cell import cell_name
from dropout_decay.studies.budget import StageBudget, stage_budgets
from dropout_decay.studies.claims.candidates import Candidate
from dropout_decay.studies.commands import holdout, search
from dropout_decay.studies.commands.calibrate import checked_calibration
from dropout_decay.studies.commands.run import schedules_for
from dropout_decay.studies.config.overrides import Command
from dropout_decay.studies.config.placement import Placement
from dropout_decay.studies.config.study import Study
from dropout_decay.studies.displayable import Displayable


class Work(NamedTuple):
    role: str
    corpus_name: str
    protocol: Protocol
    n_runs: int
    n_at_once: int
    known_schedules: list[Schedule]


@dataclass(frozen=True)
class PlannedCell:
    role: str
    cell: str
    runs: int
    schedules: dict[str, tuple[float, ...]]
    """Those known before training."""
    seconds: float
    memory_bytes: int
    params: int
    stages: list[StageBudget]


@dataclass(frozen=True)
class Estimate(Displayable):
    """Training and evaluation with nothing reused; building tokens is not counted."""

    cells: list[PlannedCell]
    n_runs: int
    seconds: float
    memory_bytes: int
    engine: str


def _experiment_work(study: Study, placement: Placement) -> Iterator[Work]:
    for protocol in study.run_protocols():
        schedules, _ = schedules_for(study, protocol, placement)
        n_runs = len(schedules) * len(study.run.seeds)
        yield Work("run", study.open_corpus().name, protocol, n_runs, n_runs, schedules)


def _search_work(study: Study, command: Command) -> Iterator[Work]:
    settings = study.search
    n_at_once = min(settings.batch, settings.most_trials or settings.batch) * len(settings.seeds)
    for corpus, protocol in study.search_cells():
        known = []
        with suppress(InputError):  # the start may need the corpus, which a dry run does not read
            known = [settings.first_schedule(protocol.stages)]
        yield Work("search", corpus.name, protocol, search.planned_runs(study, command), n_at_once, known)


def _holdout_work(study: Study, candidates: Sequence[Candidate]) -> Iterator[Work]:
    for corpus, protocol in study.holdout_cells(optional=not candidates):
        # A dry run reads no corpus, and the number of runs does not depend on its difficulty.
        stages = [replace(stage, difficulty=2.5) for stage in protocol.stages]
        tested = [of.schedule(stages) for of in candidates] or [study.search.first_schedule(stages)]
        known = [Schedule.static(rate, protocol.n_stages) for rate in study.holdout.dropout_rates]
        known += (
            at for at, of in zip(tested, candidates, strict=False) if not (of.frozen and of.frozen.formula.uses_corpus)
        )
        n_runs = holdout.planned_runs(study.holdout, tested)
        yield Work("holdout", corpus.name, protocol, n_runs, n_runs // 4, known)


def estimate(command: Command, study: Study, placement: Placement, candidates: Sequence[Candidate]) -> Estimate:
    if command == "calibrate":
        study = checked_calibration(study)
    work = [
        *(_experiment_work(study, placement) if command == "run" else ()),
        *(_search_work(study, command) if command in ("search", "calibrate") else ()),
        *(_holdout_work(study, candidates) if command in ("holdout", "calibrate") else ()),
    ]
    engine, costs, cells = choose_engine(placement.device, placement.precision), {}, []
    for role, corpus_name, protocol, n_runs, n_at_once, known in work:
        sizes = (str(protocol.shape), protocol.batch_size, protocol.block_size, protocol.vocab_size, n_at_once)
        if sizes not in costs:
            costs[sizes] = measure_cost(protocol, n_at_once, engine)
        rates = {schedule.name: schedule.dropout for schedule in known}
        seconds, memory = n_runs * costs[sizes].run_seconds(protocol), costs[sizes].memory_bytes
        name, budgets = cell_name(corpus_name, protocol), stage_budgets(protocol.stages)
        cells.append(PlannedCell(role, name, n_runs, rates, seconds, memory, protocol.params, budgets))
    is_open_ended = command in ("search", "calibrate") and not study.search.most_trials
    open_ended_minutes = (is_open_ended and study.search.minutes) or 0
    return Estimate(
        cells=cells,
        n_runs=sum(cell.runs for cell in cells),
        seconds=sum(cell.seconds for cell in cells) + 60 * open_ended_minutes,
        memory_bytes=max(cell.memory_bytes for cell in cells),
        engine=str(engine),
    )
