"""`--dry-run`: what a job would train, and a measured estimate of its time and memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dropout_decay.model.engine import choose_engine
from dropout_decay.model.protocol import Protocol
from dropout_decay.model.timing import measure_cost
from dropout_decay.schedules.frozen import FrozenFormula
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.cell import cell_name
from dropout_decay.studies.calibration import check_calibration
from dropout_decay.studies.experiment import schedules_for
from dropout_decay.studies.holdout import planned_runs
from dropout_decay.studies.overrides import Command
from dropout_decay.studies.placement import Placement
from dropout_decay.studies.study import Study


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


@dataclass(frozen=True)
class Estimate:
    """Training and evaluation from scratch; building tokens is not counted."""

    cells: list[PlannedCell]
    n_runs: int
    seconds: float
    memory_bytes: int
    engine: str


def experiment_work(study: Study) -> Iterator[Work]:
    for protocol in study.run_protocols():
        schedules = schedules_for(study.run, protocol)
        n_runs = len(schedules) * len(study.run.seeds)
        yield Work("run", study.open_corpus().name, protocol, n_runs, n_runs, schedules)


def search_work(study: Study) -> Iterator[Work]:
    settings, family = study.search, study.search.schedule_family
    n_runs, n_at_once = (n * len(settings.seeds) for n in (settings.trials, min(settings.batch, settings.trials)))
    for corpus, protocol in study.search_cells():
        first = Schedule("trial_0", tuple(family.rates(family.clipped_start(protocol.stages), protocol.stages)))
        yield Work("search", corpus.name, protocol, n_runs, n_at_once, [first])


def holdout_work(study: Study, frozen: FrozenFormula | None) -> Iterator[Work]:
    n_runs = planned_runs(study.holdout)
    for corpus, protocol in study.holdout_cells(optional=frozen is None):
        known = [frozen.formula.schedule(protocol.stages, "formula")] if frozen else []
        known += [Schedule.static(rate, protocol.n_stages) for rate in study.holdout.dropout_rates]
        yield Work("holdout", corpus.name, protocol, n_runs, n_runs // 2, known)


def estimate(command: Command, study: Study, placement: Placement, frozen: FrozenFormula | None) -> Estimate:
    if command == "calibrate":
        check_calibration(study)
    work = [
        *(experiment_work(study) if command == "run" else ()),
        *(search_work(study) if command in ("search", "calibrate") else ()),
        *(holdout_work(study, frozen) if command in ("holdout", "calibrate") else ()),
    ]
    engine, costs, cells = choose_engine(placement.device, placement.precision), {}, []
    for role, corpus_name, protocol, n_runs, n_at_once, known in work:
        sizes = (str(protocol.shape), protocol.batch_size, protocol.block_size, protocol.vocab_size, n_at_once)
        if sizes not in costs:
            costs[sizes] = measure_cost(protocol, n_at_once, engine)
        rates = {schedule.name: schedule.dropout for schedule in known}
        seconds, memory = n_runs * costs[sizes].run_seconds(protocol), costs[sizes].memory_bytes
        cells.append(PlannedCell(role, cell_name(corpus_name, protocol), n_runs, rates, seconds, memory))
    return Estimate(
        cells=cells,
        n_runs=sum(cell.runs for cell in cells),
        seconds=sum(cell.seconds for cell in cells),
        memory_bytes=max(cell.memory_bytes for cell in cells),
        engine=str(engine),
    )
