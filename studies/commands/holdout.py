"""`holdout`: candidates against their tuned controls and against each other, on paired fresh seeds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.cell import Cell
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.rows import ClaimRow, Comparison, Novelty, RunRow
from dropout_decay.search.runs.runner import Program, Runner, side_by_side
from dropout_decay.studies.claims.candidates import Candidate
from dropout_decay.studies.claims.comparison import Contest, compare
from dropout_decay.studies.claims.controls import CONTROLS, RECIPE_CONTROLS, planned_selection, tune_controls
from dropout_decay.studies.claims.novelty import assess
from dropout_decay.studies.claims.seeds import ClaimSeeds, choose_seeds
from dropout_decay.studies.claims.summary import GainSplit, by_candidate, hardest, pooled_gains, split_gain
from dropout_decay.studies.config.placement import Placement
from dropout_decay.studies.config.study import HoldoutSettings, Study
from dropout_decay.studies.displayable import Displayable
from dropout_decay.studies.job.folder import Job, open_job, prepare_cells


@dataclass(frozen=True)
class HeldOutCell:
    """One candidate in one cell."""

    corpus: str
    model: str
    dropout: tuple[float, ...]
    ramp: float
    loss: float
    bits_per_byte: float
    novelty: Novelty
    static_losses: dict[str, float]
    """The grid on which the best static rate was chosen."""
    candidate: str
    cell: str
    claim_seeds: list[int]
    verdict: str
    """That against its hardest control."""
    hardest_control: str
    schedules: dict[str, dict[str, Any]]
    """The candidate's and those of its controls, as `[run.schedules]` takes them."""
    split: GainSplit | None


@dataclass(frozen=True)
class HoldoutReport(Displayable):
    """Each of `cells` has a comparison for each of its controls, and the first candidate's also for each later one."""

    comparisons: list[Comparison]
    cells: list[HeldOutCell]
    pooled: list[Comparison]
    claim_seeds: list[int]
    selection_seeds: list[int]
    stages_trained: int
    stages_reused: int
    notes: list[str]
    output_dir: Path


def planned_runs(settings: HoldoutSettings, candidates: Sequence[Schedule]) -> int:
    """For one cell, if its controls are soon tuned and its first look settles the verdict."""
    n_recipes = sum(of.varies_other_knobs for of in candidates)
    n_controls = n_recipes * len(RECIPE_CONTROLS) + (len(CONTROLS) if n_recipes < len(candidates) else 1)
    selection = planned_selection(candidates, settings.dropout_rates) * settings.selection_seeds
    return selection + (len(candidates) + n_controls) * settings.looks[0]


def _notes(candidate: Candidate, cell: Cell, claim: ClaimRow, ledger: Ledger) -> Iterator[str]:
    subject = f"{candidate.name} on {claim.comparisons[0].cell}"
    yield from candidate.provenance.notes
    if candidate.frozen:
        yield from candidate.frozen.notes_for(cell.stages, subject)
    if any(
        run.losses.claim == run.losses.final < math.inf for run in ledger.all(RunRow, id=claim.runs[candidate.name])
    ):
        yield (
            f"{subject}: the gains are on fresh seeds, but on the validation data that tuned the controls. "
            'Return a "claim" loss to keep the two apart.'
        )


def _hold_out_cell(
    runner: Runner, candidates: Sequence[Candidate], rates: Sequence[float], seeds: ClaimSeeds, cell: Cell
) -> Program[list[ClaimRow]]:
    schedules, name = [of.schedule(cell.stages) for of in candidates], runner.register(cell)
    novelties = [assess(of.provenance, cell) for of in candidates]
    for of, novelty in zip(candidates, novelties, strict=True):
        runner.progress.notify(f"{of.name} on {name}: {novelty.description}")
    static, controls = yield from tune_controls(runner, cell, schedules, rates, seeds.selection)
    contests = [
        Contest(of.key, schedule, [control.tuned for control in own], (), [static.tuned] * (static not in own), novelty)
        for of, schedule, own, novelty in zip(candidates, schedules, controls, novelties, strict=True)
    ]
    contests[0] = contests[0]._replace(rivals=schedules[1:])
    claims = [
        replace(
            claim,
            selection_runs=[key for control in dict.fromkeys([static, *own]) for key in control.runs],
            formula=of.frozen.formula.model_dump() if of.frozen else None,
            bits_per_byte_per_nat=None if math.isnan(to_bits) else to_bits,
            notes=[
                *seeds.notes,
                *(f"{name}: {note}" for control in own for note in control.notes()),
                *_notes(of, cell, claim, runner.ledger),
            ],
        )
        for claim, of, own in zip(
            (yield from compare(runner, cell, contests, seeds)), candidates, controls, strict=True
        )
        for to_bits in [cell.bits_per_byte_per_nat(claim=True)]
    ]
    runner.ledger.add(*claims)
    return claims


def _held_out(claim: ClaimRow, runs: Mapping[str, RunRow]) -> HeldOutCell:
    assert claim.novelty
    first, against = claim.comparisons[0], hardest(claim.comparisons)
    schedules = {name: runs[ids[0]].schedule for name, ids in claim.runs.items()}
    own, grid = Schedule("", **schedules[first.candidate]), dict[float, list[float]]()
    for run in map(runs.__getitem__, dict.fromkeys(claim.selection_runs)):
        if (tried := Schedule("", **run.schedule)).is_static:
            grid.setdefault(tried.dropout[0], []).append(run.losses.final)
    return HeldOutCell(
        *(first.corpus, first.model, own.dropout, own.ramp, first.loss),
        bits_per_byte=first.loss * (claim.bits_per_byte_per_nat or math.nan),
        novelty=claim.novelty,
        static_losses={f"{rate:g}": fmean(grid[rate]) for rate in sorted(grid)},
        candidate=first.candidate,
        cell=first.cell,
        claim_seeds=claim.seeds,
        verdict=against.verdict,
        hardest_control=against.control,
        schedules=schedules,
        split=split_gain(claim, runs),
    )


def _report(job: Job, claims: Sequence[ClaimRow], seeds: ClaimSeeds) -> HoldoutReport:
    runner, runs = job.runner, {run.id: run for run in job.runner.ledger.all(RunRow)}
    return HoldoutReport(
        comparisons=[of for claim in claims for of in claim.comparisons],
        cells=[_held_out(claim, runs) for claim in claims],
        pooled=[of for own in by_candidate(claims).values() for of in pooled_gains(own, runs)],
        claim_seeds=max((claim.seeds for claim in claims[::-1] if claim.seeds[0] == seeds.claim[0]), key=len),
        selection_seeds=seeds.selection,
        stages_trained=runner.stages_trained,
        stages_reused=runner.stages_reused,
        notes=list(dict.fromkeys(note for claim in claims for note in claim.notes)),
        output_dir=job.folder,
    )


def _record_command(job: Job, candidates: Sequence[Candidate], study: Study, spent: Sequence[int]) -> None:
    words, schedules = [], dict(study.run.schedules)
    for of in candidates:
        if isinstance(of.source, Schedule):
            schedules[of.name] = of.source.definition()
        words.append(of.name if isinstance(of.source, Schedule) else job.keep_formula(of.source, of.name))
    study = study.replace(holdout=study.holdout.replace(spent_seeds=spent), run=study.run.replace(schedules=schedules))
    job.record_command(["holdout", *words, "--study"], "holdout", study)


def hold_out(
    job: Job, candidates: Sequence[Candidate], cells: Sequence[Cell], study: Study, *, is_command: bool = True
) -> HoldoutReport:
    """The result has this command's claims, and `holdout.json` has all that the folder's holdouts have made."""
    runner, settings = job.runner, study.holdout
    seeds = choose_seeds(runner.ledger, {of.key: of.provenance for of in candidates}, cells, settings, job.cache_dir)
    if is_command or seeds.spent:
        _record_command(job, candidates, study, seeds.spent)
    programs = (_hold_out_cell(runner, candidates, settings.dropout_rates, seeds, cell) for cell in cells)
    report = _report(job, [claim for of_cell in runner.run(side_by_side(programs)) for claim in of_cell], seeds)
    job.record_report("holdout.json", _report(job, [of for of in runner.ledger.all(ClaimRow) if of.novelty], seeds))
    return report


def run_holdout(
    candidates: Sequence[Candidate], study: Study, placement: Placement, own_cells: Sequence[Cell] | None = None
) -> HoldoutReport:
    cells = own_cells or prepare_cells(study.holdout_cells(), placement)
    planned = [planned_runs(study.holdout, [of.schedule(cell.stages) for of in candidates]) for cell in cells]
    identity = [
        *(of.frozen.formula.model_dump() if of.frozen else of.key for of in candidates),
        [of.key for of in cells],
    ]
    with open_job(placement.folder("holdout", identity), placement, cells) as job:
        for cell, n_runs in zip(cells, planned, strict=True):
            job.runner.expect(cell, n_runs)
        report = hold_out(job, candidates, cells, study)
        job.record_notes(report.notes)
        return report
