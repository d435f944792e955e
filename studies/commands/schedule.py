"""`schedule`: a formula's rates for a protocol."""

from collections.abc import Sequence
from dataclasses import dataclass

from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.formula.frozen import FrozenFormula
from dropout_decay.schedules.formula.terms import Formula
from dropout_decay.schedules.schedule import Stage
from dropout_decay.studies.config.placement import Placement
from dropout_decay.studies.config.study import Study
from dropout_decay.studies.displayable import Displayable


@dataclass(frozen=True)
class ModelRates:
    model: str
    params: int
    dropout: list[float]


@dataclass(frozen=True)
class ScheduleReport(Displayable):
    dropout: list[float]
    """The first model's, by stage."""
    ramp: float
    models: list[ModelRates]
    stream_token_caps: tuple[int, ...]
    formula: Formula
    notes: list[str]


def stages_for(frozen: FrozenFormula, study: Study, protocol: Protocol, placement: Placement) -> Sequence[Stage]:
    """The corpus is read only if the formula needs its difficulty."""
    if not (frozen.formula.needs_corpus and (study.corpus or study.use_cached_data)):
        return protocol.stages
    from dropout_decay.search.runs.cell import GptCell

    return GptCell.prepare(study.open_corpus(), protocol, placement.cache_dir).stages


def rates_for(frozen: FrozenFormula, study: Study, placement: Placement) -> ScheduleReport:
    models, notes, formula = [], [], frozen.formula
    for protocol in study.run_protocols():
        stages = stages_for(frozen, study, protocol, placement)
        models.append(ModelRates(protocol.shape.name, protocol.params, formula.rates(stages)))
        notes += frozen.notes_for(stages, protocol.shape.name)
    return ScheduleReport(models[0].dropout, formula.ramp, models, study.protocol.stream_token_caps, formula, notes)
