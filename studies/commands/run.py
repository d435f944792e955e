"""`run`: given schedules, models and seeds."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from dropout_decay.base.errors import InputError
from dropout_decay.model.protocol import Protocol
from dropout_decay.model.run import Losses
from dropout_decay.schedules.families.built_in import parse_anchor_decay
from dropout_decay.schedules.formula.frozen import formula_name, load_formula
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.runner import Request
from dropout_decay.studies.claims.statistics import mean_and_sd, paired_wins
from dropout_decay.studies.commands.schedule import stages_for
from dropout_decay.studies.config.placement import Placement
from dropout_decay.studies.config.study import Published, Study
from dropout_decay.studies.displayable import Displayable
from dropout_decay.studies.job.folder import open_job, prepare_cells

DEFAULT_RATES = (0.02, 0.08, 0.14, 0.2, 0.26)


@dataclass(frozen=True)
class RunResult:
    schedule: str
    model: str
    seed: int
    dropout: tuple[float, ...]
    val_loss: tuple[float, ...]
    train_loss: tuple[float, ...]
    definition: dict[str, Any]
    """The whole schedule, with any ramp or other knob."""


@dataclass(frozen=True)
class ScheduleSummary:
    """Means over seeds. `gain` and `wins` are against the model's best static rate, if it has one."""

    schedule: str
    model: str
    dropout: tuple[float, ...]
    final_loss: float
    final_loss_sd: float
    trajectory_loss: float
    gap: float
    bits_per_byte: float
    is_best_static: bool
    gain: float
    wins: int | None
    seeds: int


@dataclass(frozen=True)
class RunReport(Displayable):
    runs: list[RunResult]
    summary: list[ScheduleSummary]
    published: Published | None
    stages_trained: int
    stages_reused: int
    notes: list[str]
    output_dir: Path


def schedules_for(study: Study, protocol: Protocol, placement: Placement) -> tuple[list[Schedule], list[str]]:
    """The schedules to train, and notes on any formula that is used outside its range."""
    settings, notes = study.run, []
    rates, formulas = settings.dropout_rates, settings.formulas
    if rates is None and formulas is None and not settings.anchor_decays and not settings.schedules:
        rates, formulas = DEFAULT_RATES, ("published",)
    schedules = [
        *(Schedule.static(rate, protocol.n_stages) for rate in dict.fromkeys(rates or ())),
        *(parse_anchor_decay(text, protocol.stream_token_caps) for text in settings.anchor_decays),
        *(Schedule(name, **knobs) for name, knobs in settings.schedules.items()),
    ]
    for source in formulas or ():
        frozen, name = load_formula(source), formula_name(source)
        stages = stages_for(frozen, study, protocol, placement)
        schedules.append(frozen.formula.schedule(stages, name))
        notes += frozen.notes_for(stages, f"{name}, {protocol.shape.name}")
    if not schedules:
        raise InputError("There is nothing to run. Give --dropout-rates, --anchor-decays or --formulas.")
    for schedule in schedules:
        schedule.check_stages(protocol.n_stages)
    for name, count in Counter(schedule.name for schedule in schedules).items():
        if count > 1:
            raise InputError(f"Two schedules are called {name}. Rename one.")
    return schedules, notes


def _summarise(model: str, by_schedule: dict[Schedule, list[Losses]], to_bits: float) -> list[ScheduleSummary]:
    finals = {schedule: [losses.final for losses in by_seed] for schedule, by_seed in by_schedule.items()}
    statics = [schedule for schedule, losses in finals.items() if schedule.is_static and math.isfinite(sum(losses))]
    best = min(statics, key=lambda schedule: fmean(finals[schedule]), default=None)
    summaries = []
    for schedule, by_seed in by_schedule.items():
        mean, sd = mean_and_sd(finals[schedule])
        summaries.append(
            ScheduleSummary(
                schedule=schedule.name,
                model=model,
                dropout=schedule.dropout,
                final_loss=mean,
                final_loss_sd=sd,
                trajectory_loss=fmean(losses.trajectory for losses in by_seed),
                gap=fmean(losses.final - losses.train[-1] for losses in by_seed),
                bits_per_byte=mean * to_bits,
                is_best_static=schedule == best,
                gain=fmean(finals[best]) - mean if best else math.nan,
                wins=paired_wins(finals[best], finals[schedule]) if best and schedule != best else None,
                seeds=len(by_seed),
            )
        )
    return summaries


def _edge_notes(summaries: Sequence[ScheduleSummary], rates: Sequence[float]) -> list[str]:
    return [
        f"{best.model}: the best static rate, {best.dropout[0]:g}, is at the edge of those tried, so gains "
        "over it may be overstated. Add rates beyond it; finished runs are reused."
        for best in summaries
        if best.is_best_static and len(summaries) > 1 and best.dropout[0] in (min(rates) or None, max(rates))
    ]


def run_experiment(study: Study, placement: Placement) -> RunReport:
    protocols, seeds = study.run_protocols(), study.run.seeds
    planned = [schedules_for(study, protocol, placement) for protocol in protocols]
    schedules, notes = [of_model for of_model, _ in planned], [note for _, of_model in planned for note in of_model]
    cells = prepare_cells([(study.open_corpus(), protocol) for protocol in protocols], placement)
    folder = placement.folder(study.name, [cell.key for cell in cells])
    results, summary = [], []
    with open_job(folder, placement, cells) as job:
        kept = study.run.formulas and [job.keep_formula(source) for source in study.run.formulas]
        job.record_command(["run"], "run", study.replace(run=study.run.replace(formulas=kept)))
        runner, requests = job.runner, [Request(*pair, seeds, "run") for pair in zip(cells, schedules, strict=True)]
        for cell, of_model, *_ in requests:
            runner.expect(cell, len(of_model) * len(seeds))
        for (cell, of_model, *_), trained in zip(requests, runner.train(requests), strict=True):
            model, by_schedule = cell.model_name, dict(zip(of_model, trained, strict=True))
            results += [
                RunResult(schedule.name, model, seed, schedule.dropout, losses.val, losses.train, schedule.definition())
                for schedule, by_seed in by_schedule.items()
                for seed, losses in zip(seeds, by_seed, strict=True)
            ]
            summary += (of_cell := _summarise(model, by_schedule, cell.bits_per_byte_per_nat()))
            notes += _edge_notes(of_cell, [schedule.dropout[0] for schedule in of_model if schedule.is_static])
        job.record_notes(notes)
    return RunReport(results, summary, study.run.published, runner.stages_trained, runner.stages_reused, notes, folder)
