"""`--dry-run`: what a job would train, and a measured estimate of its time and memory."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from dropout_decay.base.errors import InputError
from dropout_decay.model.devices.engine import choose_engine
from dropout_decay.model.devices.timing import measure_cost
from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.formula.frozen import FrozenFormula
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.cell import cell_name
from dropout_decay.studies.budget import StageBudget, stage_budgets
from dropout_decay.studies.commands import holdout, search
from dropout_decay.studies.commands.calibrate import check_calibration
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


def _search_work(study: Study) -> Iterator[Work]:
    settings, space = study.search, study.search.space
    n_at_once = min(settings.batch, settings.most_trials or settings.batch) * len(settings.seeds)
    for corpus, protocol in study.search_cells():
        stages = protocol.stages
        known = []
        with suppress(InputError):  # the start may need the corpus, which a dry run does not read
            known = [space.schedule("trial_0", space.nearest(settings.start_rates(stages), stages), stages)]
        yield Work("search", corpus.name, protocol, search.planned_runs(study), n_at_once, known)


def _holdout_work(study: Study, frozen: FrozenFormula | None) -> Iterator[Work]:
    n_runs = holdout.planned_runs(study.holdout)
    for corpus, protocol in study.holdout_cells(optional=frozen is None):
        known = [Schedule.static(rate, protocol.n_stages) for rate in study.holdout.dropout_rates]
        if frozen and not frozen.formula.needs_corpus:
            known.append(frozen.formula.schedule(protocol.stages, "formula"))
        yield Work("holdout", corpus.name, protocol, n_runs, n_runs // 2, known)


def estimate(command: Command, study: Study, placement: Placement, frozen: FrozenFormula | None) -> Estimate:
    if command == "calibrate":
        check_calibration(study)
    work = [
        *(_experiment_work(study, placement) if command == "run" else ()),
        *(_search_work(study) if command in ("search", "calibrate") else ()),
        *(_holdout_work(study, frozen) if command in ("holdout", "calibrate") else ()),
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
