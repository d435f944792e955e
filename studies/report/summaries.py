"""What a report takes from `holdout.json` and `search.json`. The classes that wrote them import torch."""

import math
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator

from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.files import check_format_version
from dropout_decay.studies.strict_json import FORMAT_VERSION

# Strict JSON has null for both.
Loss = Annotated[float, BeforeValidator(lambda value: math.inf if value is None else value)]
Statistic = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]


class StoredComparison(BaseModel):
    corpus: str
    model: str
    control: str
    control_dropout: tuple[float, ...]
    control_loss: Loss
    loss: Loss
    gain: Statistic
    low: Statistic
    high: Statistic
    wins: int
    seeds: int
    gain_bits_per_byte: Statistic
    verdict: str
    is_holdout: bool


class StoredNovelty(BaseModel):
    corpus_is_new: bool | None
    model_is_new: bool | None
    description: str


class StoredCell(BaseModel):
    novelty: StoredNovelty


class Summary(BaseModel):
    format_version: int
    comparisons: list[StoredComparison]
    notes: list[str] = []


class HoldoutSummary(Summary):
    cells: list[StoredCell]
    claim_seeds: list[int]
    selection_seeds: list[int]


class StoredStudy(BaseModel):
    trials: int
    winner: int
    winner_loss: Loss
    confirmed_loss: float | None


class SearchSummary(Summary):
    studies: list[StoredStudy]


AnySummary = TypeVar("AnySummary", bound=Summary)


def read_summary(path: Path, kind: type[AnySummary]) -> AnySummary:
    try:
        summary = kind.model_validate_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path.name} is damaged. Run the job again: finished runs are reused.") from error
    check_format_version(path, summary.format_version, FORMAT_VERSION)
    return summary
