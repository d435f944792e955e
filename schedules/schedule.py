"""A schedule, and the facts about a stage from which one can be computed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse
from statistics import fmean
from typing import Any

from dropout_decay.base.errors import InputError, suggestion
from dropout_decay.schedules.knobs import KNOBS, Knob

# Searched rates are rounded to this many places, so that equal beginnings coincide exactly.
RATE_DECIMALS = 6


@dataclass(frozen=True)
class Stage:
    """One stage of a protocol. `sampled_tokens` is cumulative, counted at the stage's end."""

    params: int
    unique_tokens: int
    sampled_tokens: int
    number: int
    """From 1."""
    n_stages: int
    difficulty: float | None = None
    """Of the corpus, where there is one at hand."""
    tokens_per_step: int | None = None


def sizes_of(stages: Sequence[Stage]) -> list[Stage]:
    """The stages, whatever their corpus."""
    return [replace(stage, difficulty=None, tokens_per_step=None) for stage in stages]


def grows(stages: Sequence[Stage]) -> bool:
    return stages[-1].unique_tokens > stages[0].unique_tokens


def describe_knobs(definition: Mapping[str, Any]) -> str:
    """All but the rates. A knob that is the same in every stage is given once."""
    listed = {
        name: of if isinstance(of, list | tuple) else [of] for name, of in definition.items() if name != "dropout"
    }
    shown = {name: of if len(set(of)) > 1 else of[:1] for name, of in listed.items()}
    return ", ".join(f"{name} {' '.join(f'{value:.3g}' for value in of)}" for name, of in shown.items())


@dataclass(frozen=True, init=False)
class Schedule:
    """A name, and a value for any of the knobs in `KNOBS`, each of which is also an attribute.

    Schedule("mine", [0.3, 0.2, 0.0], lr=2e-3, cooldown=0.2)
    """

    name: str
    dropout: tuple[float, ...]
    others: tuple[tuple[str, Any], ...]
    """The knobs that are not at their defaults, so that a knob added later leaves a schedule as it was."""

    def __init__(
        self, name: str, dropout: Iterable[float], *in_order: Any, others: Iterable[tuple[str, Any]] = (), **knobs: Any
    ) -> None:
        vars(self)["name"] = name
        given = dict(others) | dict(zip(KNOBS, (dropout, *in_order), strict=False)) | knobs
        for unknown in given.keys() - KNOBS.keys():
            raise InputError(f"{name}: unknown knob {unknown!r}. {suggestion(unknown, KNOBS)}")
        values = {key: self._tidy(knob, given[key]) for key, knob in KNOBS.items() if given.get(key) is not None}
        rates = values.pop("dropout")
        changed = tuple((key, value) for key, value in values.items() if value != KNOBS[key].default)
        vars(self).update(dropout=rates, others=changed)
        self._require((highest := max(rates, default=0) * max(self.sites)) < 1, f"a site's rate reaches {highest}")

    def _tidy(self, knob: Knob, given: Any) -> Any:
        """Equal schedules must be stored alike: as floats, in tuples, and with no -0.0."""
        is_list = knob.by_stage or bool(knob.parts)
        has_items = isinstance(given, Iterable) and getattr(given, "ndim", 1) > 0
        self._require(has_items == is_list, f"{knob.name} is {'a list' if is_list else 'one number'}")
        values = tuple(float(item) + 0.0 for item in (given if is_list else [given]))
        for value in filterfalse(knob.allows, values):
            raise InputError(f"{self.name}: {knob.name} must be {knob.rule}, not {value}.")
        if knob.parts:
            has_shares = len(values) == len(knob.parts) and sum(values) > 0
            self._require(has_shares, f"{knob.name} are the relative rates of {', '.join(knob.parts)}, not {values}")
            if abs((mean := fmean(values)) - 1) > 1e-9:
                values = tuple(share / mean for share in values)
        return values if is_list else values[0]

    def _require(self, holds: bool, rule: str) -> None:
        if not holds:
            raise InputError(f"{self.name}: {rule}.")

    def __getattr__(self, name: str) -> Any:
        if name not in KNOBS or name == "dropout":
            raise AttributeError(f"a Schedule has no {name!r}")
        return dict(self.others).get(name, KNOBS[name].default)

    def __repr__(self) -> str:
        return f"Schedule({self.name!r}, {', '.join(f'{key}={value!r}' for key, value in self.definition().items())})"

    @classmethod
    def static(cls, rate: float, n_stages: int) -> Schedule:
        return cls(f"static_{rate:.10g}", (rate,) * n_stages)

    def definition(self, n_stages: int | None = None) -> dict[str, Any]:
        """The rates and every other knob that is set, as keyword arguments; or those of its first `n_stages`."""
        knobs = {"dropout": self.dropout, **dict(self.others)}
        return {key: value[:n_stages] if KNOBS[key].by_stage else value for key, value in knobs.items()}

    def check_stages(self, n_stages: int) -> None:
        for values in (value for key, value in self.definition().items() if KNOBS[key].by_stage):
            self._require(len(values) == n_stages, f"give a value for each of {n_stages} stages, not {len(values)}")

    @property
    def varies_other_knobs(self) -> bool:
        """Whether it sets more than its rates and their ramp."""
        return any(key != "ramp" for key, _ in self.others)

    @property
    def is_static(self) -> bool:
        """One rate throughout, under the protocol's own optimizer."""
        return len(set(self.dropout)) == 1 and not self.others
