"""The pressure formula: a dropout rate from how hard a stage presses a model to memorise."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

from pydantic import Field, model_validator

from dropout_decay.schedules.errors import suggestion
from dropout_decay.schedules.record import Record
from dropout_decay.schedules.schedule import Schedule, Stage


class Term(NamedTuple):
    text: str
    value: Callable[[Stage], float]


TERMS = {
    "capacity": Term("log10(params / unique_tokens)", lambda stage: math.log10(stage.params / stage.unique_tokens)),
    "repetition": Term(
        "log10(sampled_tokens / unique_tokens)", lambda stage: math.log10(stage.sampled_tokens / stage.unique_tokens)
    ),
    "intercept": Term("", lambda stage: 1.0),
}


def term_values(names: Iterable[str], stages: Sequence[Stage]) -> list[list[float]]:
    """[stages, terms]"""
    terms = [TERMS[name] for name in names]
    return [[term.value(stage) for term in terms] for stage in stages]


class Formula(Record):
    """A clamped sum of named terms."""

    coefficients: dict[str, float]
    floor: float = Field(ge=0, lt=1)
    ceiling: float = Field(ge=0, lt=1)

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        for name in self.coefficients.keys() - TERMS.keys():
            raise ValueError(f"unknown term {name!r}. {suggestion(name, TERMS)}")
        if self.floor > self.ceiling:
            raise ValueError(f"the floor ({self.floor}) is above the ceiling ({self.ceiling}).")
        return self

    def rates(self, stages: Sequence[Stage]) -> list[float]:
        pressures = (
            math.fsum(factor * value for factor, value in zip(self.coefficients.values(), values, strict=True))
            for values in term_values(self.coefficients, stages)
        )
        return [min(max(pressure, self.floor), self.ceiling) for pressure in pressures]

    def schedule(self, stages: Sequence[Stage], name: str) -> Schedule:
        return Schedule(name, tuple(self.rates(stages)))

    def __str__(self) -> str:
        parts = [f"{factor:.3f} * {TERMS[name].text}".removesuffix(" * ") for name, factor in self.coefficients.items()]
        return f"clamp({' + '.join(parts).replace('+ -', '- ')}, {self.floor:.3f}, {self.ceiling:.3f})"


PUBLISHED = Formula(
    coefficients={"capacity": 0.154, "repetition": 0.249, "intercept": -0.210}, floor=0.02, ceiling=0.65
)
