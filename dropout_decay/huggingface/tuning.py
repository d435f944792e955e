"""`tune`: search a recipe for a user's own causal language model, and test it against their present settings."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers import TrainingArguments

from dropout_decay.api import resolve_search
from dropout_decay.base.errors import InputError
from dropout_decay.huggingface.runs import Survey, TrainerRuns
from dropout_decay.schedules.formula.frozen import Provenance, load_formula
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.schedules.timeline import Counts
from dropout_decay.schedules.training.plan import recipe_for
from dropout_decay.search.runs.own_cell import OwnCell
from dropout_decay.search.runs.rows import Comparison
from dropout_decay.studies.claims.candidates import winners_key
from dropout_decay.studies.claims.comparison import Contest, compare
from dropout_decay.studies.claims.seeds import choose_seeds
from dropout_decay.studies.commands.search import HasStudies, SearchedStudy, open_search_job, search_in
from dropout_decay.studies.config.overrides import StudySource
from dropout_decay.studies.config.study import Study, load_study
from dropout_decay.studies.displayable import Displayable

_DEFAULT_TRIALS = 12
# The factor by which the learning rate's range reaches beyond the rates that are known to be plausible.
_LR_REACH = 20.0
# With no better guess than the user's learning rate, the first trials take these multiples of it, since the sampler
# searches only near the best that it knows.
_LR_FACTORS = (0.4, 3, 10)
# Adapters start from nothing, and usually want a rate this many times a whole model's.
_ADAPTERS_LR = 4.0


@dataclass(frozen=True)
class Tuning(Displayable, HasStudies):
    """`DropoutCallback` takes this, or its `schedule`."""

    schedule: Schedule
    stage_steps: tuple[int, ...]
    comparisons: list[Comparison]
    """Of the winner with the present settings."""
    studies: list[SearchedStudy]
    stages_trained: int
    stages_reused: int
    notes: list[str]
    output_dir: Path
    report: Path


def _space(survey: Survey, cell: OwnCell) -> tuple[dict[str, Any], list[Schedule]]:
    """The fields of `[search]` that make the space, and the first schedules to try."""
    present = start = survey.like_present
    if not survey.is_fine_tuning:
        start, _ = recipe_for(load_formula("tuned"), cell.stages, present.lr)
    low, high = sorted([present.lr, start.lr])
    reach, boost = _LR_REACH if low == high else math.sqrt(_LR_REACH), _ADAPTERS_LR if survey.is_mostly_frozen else 1
    rates = [float(f"{low * boost * factor:.3g}") for factor in _LR_FACTORS if low == high]
    knobs = {
        "lr": (low / reach, high * reach * boost),
        "warmup": (0.0, max(0.2, start.warmup)),
        "cooldown": (0.0, 1.0),
        "weight_decay": (0.0, max(1.0, 4 * max(start.weight_decay))),
    }
    firsts = [start, *(Schedule("start", start.dropout, others=start.others, lr=lr) for lr in rates), present]
    highest = max(0.4 if survey.is_fine_tuning else 0.7, *start.dropout)
    return {"family": "anchors", "options": {"rate": (0.0, highest)}, "knobs": knobs}, firsts


def _with_space(study: Study, space: Mapping[str, Any], knobs: Mapping[str, Any]) -> Study:
    """Whatever the user's study states stands."""
    stated = study.search.model_dump(exclude_defaults=True)
    fields = {**space, **({"options": {}} if "family" in stated else {}), **stated}
    fields["knobs"] = {**space["knobs"], **stated.get("knobs", {}), **knobs}
    if not stated.keys() & {"trials", "minutes"}:
        fields["trials"] = _DEFAULT_TRIALS
    return study.replace(search=fields)


def tune(
    model_init: Callable[[], nn.Module],
    train_dataset: Any,
    eval_dataset: Any,
    args: TrainingArguments | None = None,
    *,
    data_collator: Callable[[list[Any]], Any] | None = None,
    prefix_sizes: Iterable[int] | None = None,
    stage_steps: Counts | None = None,
    knobs: Mapping[str, Any] | None = None,
    study: StudySource | None = None,
    version: str | None = None,
    **settings: Any,
) -> Tuning:
    """Search dropout, learning rate, warm-up, cool-down and weight decay together. The same call resumes.

    Args:
        model_init: Builds the model afresh for each run, as for the Trainer.
        train_dataset, eval_dataset, data_collator: As for the Trainer. The search sees the first half of
            `eval_dataset`, and the final test the second.
        args: Your present settings, which also give the batch size and the run's length.
        prefix_sizes: For a growing corpus, the examples from which each stage draws.
        stage_steps: In place of an even share of the steps in `args`. A fixed corpus has one stage without it.
        knobs: A range or a fixed value for any of them, as in `[search.knobs]`.
        study: Its `[search]`, and the seeds of its `[holdout]`.
        version: Stands for `model_init`'s code, if its hash differs between calls that should share results.
        settings: Those of `run_search`, such as `trials`, `output_dir`, `workers` or `sampler`.
    """
    if not isinstance(knobs, Mapping | None):
        raise InputError(f"knobs is a dict, such as {{'lr': (1e-5, 1e-3)}}, not {knobs!r}.")
    runs = TrainerRuns(model_init, train_dataset, eval_dataset, args, data_collator, prefix_sizes, stage_steps, version)
    survey = runs.survey()
    cell = OwnCell(runs, **survey.facts)
    space, firsts = _space(survey, cell)
    given = study if isinstance(study, Study) else Study(name="tune") if study is None else load_study(study)
    study, placement = resolve_search("search", _with_space(given, space, knobs or {}), settings, [cell])
    if not study.search.start:
        study = study.replace(search=study.search.starting_at(firsts))

    with open_search_job("tune", study, [cell], placement) as job:
        runner = job.runner
        runner.expect(cell, 2 * study.holdout.looks[0])
        found = search_in(job, study, [cell], has_control=False)
        winner = Schedule("winner", **found.studies[0].schedule)
        key = winners_key([winner])
        seeds = choose_seeds(runner.ledger, {key: Provenance()}, [cell], study.holdout, job.cache_dir)
        (claim,) = runner.run(compare(runner, cell, [Contest(key, winner, [survey.present])], seeds))
        notes = [*found.notes, *seeds.notes]
        if claim.comparisons[0].gain < 0:
            notes.append("Your present settings did better than the winner on fresh seeds. Keep them, or add trials.")
        runner.ledger.add(replace(claim, notes=notes))
        job.record_notes(notes)
        counts: dict[str, Any] = {"stages_trained": runner.stages_trained, "stages_reused": runner.stages_reused}
        job.record_report("search.json", replace(found, comparisons=claim.comparisons, notes=notes, **counts))
    paths: dict[str, Any] = {"output_dir": job.folder, "report": job.folder / "report.html"}
    return Tuning(winner, runs.timeline.lengths, claim.comparisons, found.studies, notes=notes, **counts | paths)
