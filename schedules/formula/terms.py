"""The pressure formula: a dropout rate from how hard a stage presses a model to memorise."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

from pydantic import Field, model_validator

from dropout_decay.base.errors import NOT_REGISTERED, InputError, suggestion
from dropout_decay.base.files import content_hash
from dropout_decay.base.record import Record
from dropout_decay.schedules.schedule import Schedule, Stage


class Term(NamedTuple):
    text: str
    value: Callable[[Stage], float]


# Text repeated this often has little left to teach, so further repeats press the model less and less.
_HALF_SATURATED_REPEATS = 15
# Of ordinary English prose, so that the term leaves the intercept its meaning.
_USUAL_DIFFICULTY = 2.5


def _saturating_repeats(stage: Stage) -> float:
    return stage.sampled_tokens / (stage.sampled_tokens + _HALF_SATURATED_REPEATS * stage.unique_tokens)


def _difficulty(stage: Stage) -> float:
    if stage.difficulty is None:
        raise InputError("This formula depends on the corpus's difficulty. Pass --corpus, so that it can be measured.")
    return stage.difficulty - _USUAL_DIFFICULTY


TERMS = {
    "capacity": Term("log10(params / unique_tokens)", lambda stage: math.log10(stage.params / stage.unique_tokens)),
    "repetition": Term(
        "log10(sampled_tokens / unique_tokens)", lambda stage: math.log10(stage.sampled_tokens / stage.unique_tokens)
    ),
    "saturating_repeats": Term(
        f"sampled_tokens / (sampled_tokens + {_HALF_SATURATED_REPEATS} * unique_tokens)", _saturating_repeats
    ),
    "last_stage": Term("[last stage]", lambda stage: float(stage.number == stage.n_stages)),
    "time_left": Term("(1 - stage / n_stages)", lambda stage: 1 - stage.number / stage.n_stages),
    "difficulty": Term(f"(difficulty - {_USUAL_DIFFICULTY})", _difficulty),
    "intercept": Term("", lambda stage: 1.0),
}
BUILT_IN_TERMS = tuple(TERMS)
Form = tuple[str, ...]


def register_term(name: str, value: Callable[[Stage], float], text: str | None = None) -> None:
    """Add a term that forms can name. `text` is how a printed formula shows it."""
    if name in BUILT_IN_TERMS or not (isinstance(name, str) and name.isidentifier()):
        raise InputError(f"A term needs a name of its own, of letters, digits and underscores, not {name!r}.")
    if not callable(value):
        raise InputError(f"The term {name} must be a function of a Stage, not {value!r}.")

    def checked(stage: Stage) -> float:
        if not math.isfinite(number := float(value(stage))):
            raise InputError(f"The term {name} is {number} for {stage}. It must be finite.")
        return number

    TERMS[name] = Term(text or name, checked)


def check_form(names: Sequence[str]) -> Form:
    """The form with these terms: each once, in the order of `TERMS`, and ending in the intercept."""
    if isinstance(names, str) or not names:
        raise InputError(f'A form is a list of one or more terms, such as ["capacity", "repetition"], not {names!r}.')
    for name in names:
        if name not in TERMS:
            raise InputError(f"unknown term {name!r}. {suggestion(name, TERMS)} {NOT_REGISTERED}")
    return (*(name for name in TERMS if name in names and name != "intercept"), "intercept")


def term_values(names: Iterable[str], stages: Sequence[Stage]) -> list[list[float]]:
    """[stages, terms]"""
    terms = [TERMS[name] for name in names]
    return [[term.value(stage) for term in terms] for stage in stages]


class Formula(Record):
    """A clamped sum of named terms."""

    coefficients: dict[str, float]
    floor: float = Field(ge=0, lt=1)
    ceiling: float = Field(ge=0, lt=1)
    ramp: float = Field(default=0.0, ge=-1, le=1)
    """The rate's climb inside each stage, as in the runs that it was fitted on."""

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        check_form(list(self.coefficients))
        if self.floor > self.ceiling:
            raise ValueError(f"the floor ({self.floor}) is above the ceiling ({self.ceiling}).")
        return self

    @property
    def key(self) -> str:
        return content_hash(self.model_dump(exclude_defaults=True))

    @property
    def needs_corpus(self) -> bool:
        return "difficulty" in self.coefficients

    def rates(self, stages: Sequence[Stage]) -> list[float]:
        pressures = (
            math.fsum(factor * value for factor, value in zip(self.coefficients.values(), values, strict=True))
            for values in term_values(self.coefficients, stages)
        )
        return [min(max(pressure, self.floor), self.ceiling) for pressure in pressures]

    def schedule(self, stages: Sequence[Stage], name: str) -> Schedule:
        return Schedule(name, tuple(self.rates(stages)), ramp=self.ramp)

    @property
    def equations(self) -> str:
        return f"dropout = {self}"

    def __str__(self) -> str:
        parts = [f"{factor:.3f} * {TERMS[name].text}".removesuffix(" * ") for name, factor in self.coefficients.items()]
        text = f"clamp({' + '.join(parts).replace('+ -', '- ')}, {self.floor:.3f}, {self.ceiling:.3f})"
        return f"{text}, with a ramp of {self.ramp:g} inside each stage" if self.ramp else text


PUBLISHED = Formula(
    coefficients={"capacity": 0.154, "repetition": 0.249, "intercept": -0.210}, floor=0.02, ceiling=0.65
)
