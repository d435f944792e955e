"""How each cell is searched: the `[search]` table of a study file."""

from functools import cached_property
from typing import Any, Literal, Self, get_args

from pydantic import Field, model_validator

from dropout_decay.model.protocol import Positive, Seed, Seeds
from dropout_decay.schedules.families import make_family
from dropout_decay.schedules.family import Family
from dropout_decay.schedules.record import Record

Sampler = Literal["tpe", "gp", "qmc", "random"]
SAMPLERS = get_args(Sampler)


class SearchSettings(Record):
    family: str = "pressure"
    options: dict[str, Any] = Field(default_factory=dict)
    trials: Positive = 24
    batch: Positive = 8
    seeds: Seeds = (1,)
    sampler: Sampler = "tpe"
    seed: Seed = 0

    @cached_property
    def schedule_family(self) -> Family:
        return make_family(self.family, **self.options)

    @model_validator(mode="after")
    def _family_exists(self) -> Self:
        _ = self.schedule_family
        return self
