"""`schedule`: a formula's rates for a protocol."""

from dataclasses import dataclass

from dropout_decay.schedules.formula import Formula
from dropout_decay.schedules.frozen import FrozenFormula
from dropout_decay.studies.study import Study


@dataclass(frozen=True)
class ModelRates:
    model: str
    params: int
    dropout: list[float]


@dataclass(frozen=True)
class ScheduleReport:
    dropout: list[float]
    """The first model's, by stage."""
    models: list[ModelRates]
    stream_token_caps: tuple[int, ...]
    formula: Formula
    notes: list[str]


def rates_for(frozen: FrozenFormula, study: Study) -> ScheduleReport:
    models, notes = [], []
    for protocol in study.run_protocols():
        models.append(ModelRates(protocol.shape.name, protocol.params, frozen.formula.rates(protocol.stages)))
        notes += frozen.extrapolation_notes(protocol.stages, protocol.shape.name)
    return ScheduleReport(models[0].dropout, models, study.protocol.stream_token_caps, frozen.formula, notes)
