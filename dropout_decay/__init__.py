"""Find dropout schedules for language models trained on a growing corpus."""

from dropout_decay.api import (
    calibrate,
    dashboard,
    doctor,
    dry_run,
    fit,
    holdout,
    prepare,
    run,
    run_search,
    schedule,
    status,
)
from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.frozen import load_formula
from dropout_decay.schedules.training.sampler import ExpandingPrefixSampler
from dropout_decay.schedules.training.scheduler import DropoutScheduler
from dropout_decay.studies.study import Study, load_study

__all__ = [
    "DropoutScheduler",
    "ExpandingPrefixSampler",
    "InputError",
    "Protocol",
    "Study",
    "calibrate",
    "dashboard",
    "doctor",
    "dry_run",
    "fit",
    "holdout",
    "load_formula",
    "load_study",
    "prepare",
    "run",
    "run_search",
    "schedule",
    "status",
]
