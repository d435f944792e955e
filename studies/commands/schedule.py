"""`schedule`: a formula's settings for a protocol."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from dropout_decay.base.errors import InputError
from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.formula.frozen import FrozenFormula
from dropout_decay.schedules.formula.terms import Formula
from dropout_decay.schedules.schedule import Stage
from dropout_decay.schedules.timeline import one_or_each, whole
from dropout_decay.studies.config.placement import Placement
from dropout_decay.studies.config.study import Study
from dropout_decay.studies.displayable import Displayable
lazy from dropout_decay.search.runs.cell import GptCell


@dataclass(frozen=True)
class ModelRates:
    model: str
    params: int
    dropout: list[float] | None
    """By stage, or None if the formula holds none."""
    knobs: dict[str, Any]
    """The formula's others: each a number, or one for each stage."""


@dataclass(frozen=True)
class ScheduleReport(Displayable):
    """`dropout` and `knobs` are the first model's. Each of those knobs is also an attribute, and a key of the JSON."""

    dropout: list[float] | None
    ramp: float
    knobs: dict[str, Any]
    models: list[ModelRates]
    stream_token_caps: tuple[int, ...]
    formula: Formula
    notes: list[str]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("knobs", ()):
            raise AttributeError(f"the formula has no {name!r}")
        return self.knobs[name]


def stages_for(frozen: FrozenFormula, study: Study, protocol: Protocol, placement: Placement) -> Sequence[Stage]:
    """The corpus is read only if the formula needs its difficulty."""
    if not (frozen.formula.uses_corpus and (study.corpus or study.use_cached_data)):
        return protocol.stages
    return GptCell.prepare(study.open_corpus(), protocol, placement.cache_dir).stages


def _with_sizes(stages: Sequence[Stage], params: float | None, sampled_tokens: Any) -> list[Stage]:
    totals = [stage.sampled_tokens for stage in stages]
    if sampled_tokens is not None:
        given = one_or_each("sampled_tokens", sampled_tokens)
        totals = [given] if isinstance(given, int) else list(given)
        if len(totals) == 1:
            totals = [max(of.number, totals[0] * of.number // len(stages)) for of in stages]
        if len(totals) != len(stages) or any(later <= earlier for earlier, later in pairwise(totals)):
            raise InputError(
                f"sampled_tokens counts from the run's start, so give one total, or a rising number for each of the "
                f"{len(stages)} stream_token_caps, not {totals}."
            )
    size = stages[0].params if params is None else whole("params", params)
    return [replace(stage, params=size, sampled_tokens=total) for stage, total in zip(stages, totals, strict=True)]


def rates_for(
    frozen: FrozenFormula, study: Study, placement: Placement, params: float | None = None, sampled_tokens: Any = None
) -> ScheduleReport:
    models, notes, formula = [], [], frozen.formula
    for protocol in study.run_protocols()[: None if params is None else 1]:
        stages = _with_sizes(stages_for(frozen, study, protocol, placement), params, sampled_tokens)
        name, rates = protocol.shape.name if params is None else "yours", formula.rates(stages)
        models.append(
            ModelRates(name, stages[0].params, rates if formula.coefficients else None, formula.knob_values(stages))
        )
        notes += frozen.notes_for(stages, name)
    first, caps = models[0], study.protocol.stream_token_caps
    return ScheduleReport(first.dropout, formula.ramp, first.knobs, models, caps, formula, notes)
