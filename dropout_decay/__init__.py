"""Find training schedules for language models with limited data."""

from dropout_decay.api import (
    cache,
    calibrate,
    dashboard,
    doctor,
    dry_run,
    fit,
    holdout,
    load_results,
    prepare,
    report,
    run,
    run_search,
    schedule,
    status,
    worker,
)
from dropout_decay.base.errors import InputError
from dropout_decay.inspecting import inspect_attention, inspect_probe, inspect_sample, inspect_tokens
from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.families import register_family
from dropout_decay.schedules.families.family import Family, Range
from dropout_decay.schedules.formula.frozen import load_formula
from dropout_decay.schedules.formula.terms import register_term
from dropout_decay.schedules.schedule import Schedule, Stage
from dropout_decay.schedules.training.plan import ExtrapolationWarning
from dropout_decay.schedules.training.sampler import ExpandingPrefixSampler
from dropout_decay.schedules.training.scheduler import DropoutScheduler
from dropout_decay.studies.config.study import Study, load_study
lazy from dropout_decay.search.runs.own_cell import OwnCell

__all__ = [
    "DropoutScheduler",
    "ExpandingPrefixSampler",
    "ExtrapolationWarning",
    "Family",
    "InputError",
    "OwnCell",
    "Protocol",
    "Range",
    "Schedule",
    "Stage",
    "Study",
    "cache",
    "calibrate",
    "dashboard",
    "doctor",
    "dry_run",
    "fit",
    "holdout",
    "inspect_attention",
    "inspect_probe",
    "inspect_sample",
    "inspect_tokens",
    "load_formula",
    "load_results",
    "load_study",
    "prepare",
    "register_family",
    "register_term",
    "report",
    "run",
    "run_search",
    "schedule",
    "status",
    "worker",
]
