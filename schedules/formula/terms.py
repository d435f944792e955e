"""Formulas: each knob's value from the model's size, the tokens and how often they repeat."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from pydantic import Field, model_validator

from dropout_decay.base.errors import NOT_REGISTERED, InputError, suggestion
from dropout_decay.base.files import content_hash
from dropout_decay.base.record import Record
from dropout_decay.schedules.knobs import KNOBS, formula_knobs
from dropout_decay.schedules.schedule import Schedule, Stage, grows


class Term(NamedTuple):
    text: str
    value: Callable[[Stage, Sequence[Stage]], float]
    """Of a stage, and all the stages of its run."""
    by_stage: bool = True


# Text repeated this often has little left to teach, so further repeats press the model less and less.
_HALF_SATURATED_REPEATS = 15
# Of ordinary English prose, so that the term leaves the intercept its meaning.
_USUAL_DIFFICULTY = 2.5
# Text that is stranger than this, in either direction, would take a power law far beyond its evidence.
_LARGEST_EXCESS = 0.6
_USUAL_GROWING_EPOCHS = 5


def _saturating_repeats(stage: Stage) -> float:
    return stage.sampled_tokens / (stage.sampled_tokens + _HALF_SATURATED_REPEATS * stage.unique_tokens)


def _difficulty(stage: Stage) -> float:
    if stage.difficulty is None:
        raise InputError("This formula depends on the corpus's difficulty. Pass --corpus, so that it can be measured.")
    return stage.difficulty - _USUAL_DIFFICULTY


def _excess_difficulty(stage: Stage, _: Sequence[Stage]) -> float:
    try:
        return min(max(_difficulty(stage), -_LARGEST_EXCESS), _LARGEST_EXCESS)
    except InputError:  # it is not known
        return 0.0


def _log_growing_epochs(_: Stage, run: Sequence[Stage]) -> float:
    return grows(run) * math.log10(run[-1].sampled_tokens / run[-1].unique_tokens / _USUAL_GROWING_EPOCHS)


def _of_stage(text: str, value: Callable[[Stage], float]) -> Term:
    return Term(text, lambda stage, _: value(stage))


def _log_of_run(text: str, value: Callable[[Stage, Stage], float]) -> Term:
    """`value` takes the run's first stage and its last."""
    return Term(f"log10({text})", lambda _, run: math.log10(value(run[0], run[-1])), by_stage=False)


USUAL_BATCH = 2048
TERMS = {
    "capacity": _of_stage("log10(params / unique_tokens)", lambda of: math.log10(of.params / of.unique_tokens)),
    "repetition": _of_stage(
        "log10(sampled_tokens / unique_tokens)", lambda of: math.log10(of.sampled_tokens / of.unique_tokens)
    ),
    "saturating_repeats": _of_stage(
        f"sampled_tokens / (sampled_tokens + {_HALF_SATURATED_REPEATS} * unique_tokens)", _saturating_repeats
    ),
    "last_stage": _of_stage("[last stage]", lambda stage: float(stage.number == stage.n_stages)),
    "time_left": _of_stage("(1 - stage / n_stages)", lambda stage: 1 - stage.number / stage.n_stages),
    "difficulty": Term(f"(difficulty - {_USUAL_DIFFICULTY})", lambda stage, _: _difficulty(stage), by_stage=False),
    # On a fixed corpus, each of these is the same in every stage. No user's term can have a hyphen in its name.
    "log-params": _log_of_run("params / 1e6", lambda _, last: last.params / 1e6),
    "log-tokens": _log_of_run("total_tokens / 1e6", lambda _, last: last.sampled_tokens / 1e6),
    "log-epochs": _log_of_run("total_tokens / last_prefix", lambda _, last: last.sampled_tokens / last.unique_tokens),
    "log-growth": _log_of_run(
        "last_prefix / first_prefix", lambda first, last: last.unique_tokens / first.unique_tokens
    ),
    "log-batch": _log_of_run(
        f"tokens_per_step / {USUAL_BATCH}", lambda _, last: (last.tokens_per_step or USUAL_BATCH) / USUAL_BATCH
    ),
    "log-growing-epochs": Term(
        f"log10(total_tokens / last_prefix / {_USUAL_GROWING_EPOCHS} if it grows, else 1)", _log_growing_epochs, False
    ),
    "excess-difficulty": Term("[excess difficulty]", _excess_difficulty, by_stage=False),
    "growth-ahead": Term(
        "log10(last_prefix / unique_tokens)", lambda of, run: math.log10(run[-1].unique_tokens / of.unique_tokens)
    ),
    "fully-grown": Term(
        "[grown to the last prefix]", lambda of, run: float(grows(run) and of.unique_tokens == run[-1].unique_tokens)
    ),
    "intercept": Term("", lambda *_: 1.0, by_stage=False),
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

    TERMS[name] = _of_stage(text or name, checked)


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
    return [[term.value(stage, stages) for term in terms] for stage in stages]


def _sums(coefficients: Mapping[str, float], stages: Sequence[Stage]) -> list[float]:
    return [
        math.fsum(factor * value for factor, value in zip(coefficients.values(), values, strict=True))
        for values in term_values(coefficients, stages)
    ]


class PowerLaw(Record):
    """A positive knob: its logarithm is a sum of named terms."""

    coefficients: dict[str, float]
    ceiling: float | None = Field(default=None, gt=0)

    @property
    def by_stage(self) -> bool:
        return any(TERMS[name].by_stage for name in self.coefficients)

    def values(self, stages: Sequence[Stage]) -> list[float]:
        return [float(f"{min(10**power, self.ceiling or math.inf):.6g}") for power in _sums(self.coefficients, stages)]

    def __str__(self) -> str:
        parts = [f"{10 ** self.coefficients.get('intercept', 0):.3g}"]
        for name, power in self.coefficients.items():
            if (text := TERMS[name].text).startswith("log10("):
                parts.append(f"{text.removeprefix('log10')}^{power:.3f}")
            elif text:
                parts.append(f"{10**power:.3g}^{text}")
        text = " * ".join(parts)
        return f"min({text}, {self.ceiling:.3g})" if self.ceiling and len(parts) > 1 else text


class Formula(Record):
    """Dropout as a clamped sum of named terms, and any other knobs as power laws. One with those is a recipe."""

    coefficients: dict[str, float] = Field(default_factory=dict)
    """Empty if it holds no dropout."""
    floor: float = Field(default=0.0, ge=0, lt=1)
    ceiling: float = Field(default=0.0, ge=0, lt=1)
    ramp: float = Field(default=0.0, ge=-1, le=1)
    """The rate's climb inside each stage, as in the runs that it was fitted on."""
    knobs: dict[str, PowerLaw] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        for name in self.knobs.keys() - (known := formula_knobs().keys() - {"dropout"}):
            raise ValueError(f"a formula cannot hold {name!r}. {suggestion(name, sorted(known))}")
        check_form(self.terms)
        if self.coefficients and "ceiling" not in self.model_fields_set:
            raise ValueError("ceiling is missing.")
        if self.floor > self.ceiling:
            raise ValueError(f"the floor ({self.floor}) is above the ceiling ({self.ceiling}).")
        return self

    @property
    def terms(self) -> list[str]:
        return [*self.coefficients, *(name for law in self.knobs.values() for name in law.coefficients)]

    @property
    def key(self) -> str:
        return content_hash(self.model_dump(exclude_defaults=True))

    @property
    def uses_corpus(self) -> bool:
        """Whether its values depend on the corpus's difficulty. Some terms take an unknown one to be the usual one."""
        return any(term in self.terms for term in ("difficulty", "excess-difficulty"))

    def rates(self, stages: Sequence[Stage]) -> list[float]:
        return [min(max(pressure, self.floor), self.ceiling) for pressure in _sums(self.coefficients, stages)]

    def knob_values(self, stages: Sequence[Stage]) -> dict[str, Any]:
        """For each of its other knobs, a number, or one for each stage."""
        values: dict[str, Any] = {
            name: law.values(stages) if law.by_stage else law.values(stages)[-1] for name, law in self.knobs.items()
        }
        return values | {name: max(1, round(values[name])) for name in values.keys() & {"batch_size"}}

    def schedule(self, stages: Sequence[Stage], name: str) -> Schedule:
        laws = {key: (KNOBS[key], law.values(stages)) for key, law in self.knobs.items() if key in KNOBS}
        knobs: dict[str, Any] = {key: values if of.by_stage else values[-1] for key, (of, values) in laws.items()}
        return Schedule(name, tuple(self.rates(stages)), ramp=self.ramp, **knobs)

    @property
    def _dropout_text(self) -> str:
        parts = [f"{factor:.3f} * {TERMS[name].text}".removesuffix(" * ") for name, factor in self.coefficients.items()]
        text = f"clamp({' + '.join(parts).replace('+ -', '- ')}, {self.floor:.3f}, {self.ceiling:.3f})"
        return f"{text}, with a ramp of {self.ramp:g} inside each stage" if self.ramp else text

    @property
    def equations(self) -> str:
        lines = [f"dropout = {self._dropout_text}"] if self.coefficients else []
        return "\n".join(lines + [f"{name} = {law}" for name, law in self.knobs.items()])

    def __str__(self) -> str:
        return self.equations if self.knobs else self._dropout_text


PUBLISHED = Formula(
    coefficients={"capacity": 0.154, "repetition": 0.249, "intercept": -0.210}, floor=0.02, ceiling=0.65
)
