"""How each cell is searched: the `[search]` table of a study file."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, PrivateAttr, WrapValidator, model_validator

from dropout_decay.base.code_fingerprint import code_fingerprint
from dropout_decay.base.errors import InputError
from dropout_decay.model.protocol import Count, Positive, Seed, Seeds
from dropout_decay.schedules.families import OWN_FAMILIES
from dropout_decay.schedules.formula.frozen import load_formula
from dropout_decay.schedules.formula.terms import Formula
from dropout_decay.schedules.schedule import Schedule, Stage, grows
from dropout_decay.schedules.space import FamilyChoice, KnobSettings, Space

Sampler = Literal["guided", "tpe", "gp", "cmaes", "qmc", "grid", "random"]
SAMPLERS = get_args(Sampler)
DEFAULT_TRIALS = 24
USUAL_PLANNED_TRIALS = 8
_DEFAULT_LEADERS = 3
_FIRST_FIELDS = ("family", "options", "knobs", "scope", "batch", "seeds", "sampler", "seed", "grid_points", "pruner")
_FIRST_KNOBS = ("ramp", "embedding", "attention", "lr", "warmup", "cooldown", "weight_decay")
_OBJECT = " object"
# One of Optuna's own objects is recorded by its class, as "TPESampler object".
_OrObject = WrapValidator(lambda given, check: given if str(given).endswith(_OBJECT) else check(given))


class OptunaObjects:
    """A user's sampler, pruner and callbacks."""

    def __init__(
        self, sampler: Any = None, pruner: Any = None, callbacks: Sequence[Callable[..., object]] = ()
    ) -> None:
        self.sampler, self.pruner, self.callbacks = sampler, pruner, callbacks
        self._unused: tuple[Any, Any] | None = None
        # Before they are called, since one may count its calls.
        self.callback_hashes = list(map(code_fingerprint, callbacks))

    def for_a_search(self) -> tuple[Any, Any]:
        """The first has the sampler and pruner themselves. They remember its study, so each other has copies."""
        if self._unused is None:
            self._unused = _copied(self.sampler), _copied(self.pruner)
            return self.sampler, self.pruner
        return _copied(self._unused[0]), _copied(self._unused[1])


def _copied(thing: Any) -> Any:
    try:
        return copy.deepcopy(thing)
    except TypeError, RuntimeError:  # it holds a lock, a connection or the like
        return thing


class SearchSettings(FamilyChoice):
    knobs: KnobSettings = Field(default_factory=dict)
    start: str | None = None
    scope: Literal["cell", "shared"] = "cell"
    trials: Positive | None = None
    minutes: float | None = Field(default=None, gt=0)
    least_saving: float = Field(default=0.0002, gt=0)
    batch: Positive = 4
    seeds: Seeds = (1,)
    sampler: Annotated[Sampler, _OrObject] = "guided"
    seed: Seed = 0
    grid_points: int = Field(default=3, ge=2)
    pruner: Annotated[Literal["none", "median"], _OrObject] = "none"
    leaders: Count | None = None
    leader_seeds: Positive = 2
    _objects: OptunaObjects | None = PrivateAttr(default=None)
    _given_starts: Sequence[Schedule] = PrivateAttr(default=())

    @model_validator(mode="after")
    def _start_loads(self) -> Self:
        _ = self._start_formula
        return self

    @cached_property
    def _start_formula(self) -> Formula | None:
        return load_formula(self.start).formula if self.start else None

    def using(self, sampler: Any, pruner: Any, callbacks: Sequence[Callable[..., object]]) -> Self:
        given = {"sampler": sampler, "pruner": pruner}
        changed = self.replace(**{name: type(of).__name__ + _OBJECT for name, of in given.items() if of is not None})
        changed._objects = OptunaObjects(sampler, pruner, callbacks)
        return changed

    def starting_at(self, schedules: Sequence[Schedule]) -> Self:
        """They are the first trials, and the search goes on about the best of them."""
        changed = self.model_copy()
        changed._given_starts = schedules
        return changed

    def first_trials(self, stages: Sequence[Stage]) -> Sequence[Schedule]:
        return self._given_starts or [self.start_schedule(stages)]

    @property
    def objects(self) -> OptunaObjects:
        objects = self._objects or OptunaObjects()
        for name in ("sampler", "pruner"):
            if (recorded := getattr(self, name)).endswith(_OBJECT) and getattr(objects, name) is None:
                raise InputError(f"This study's {name} is a {recorded}, which a file cannot hold. Pass it in Python.")
        return objects

    def definition(self) -> dict[str, Any]:
        """What the trials depend on. Budgets are not part of it, so they can grow."""
        budgets = ("trials", "minutes", "least_saving", "leaders", "leader_seeds")
        fields = self.stable_fields(_FIRST_FIELDS, exclude=(*budgets, "start"))
        fields |= {
            "knobs": dict.fromkeys(_FIRST_KNOBS) | fields["knobs"],
            "options": self.chosen.model_dump(mode="json"),
        }
        if type(self.chosen) in OWN_FAMILIES.values():
            fields["family's code"] = code_fingerprint(type(self.chosen))
        return fields

    @property
    def space(self) -> Space:
        return Space(self.chosen, self.knobs)

    @property
    def most_trials(self) -> int | None:
        """None if only time limits a study."""
        return self.trials or (None if self.minutes else DEFAULT_TRIALS)

    @property
    def n_leaders(self) -> int:
        return _DEFAULT_LEADERS if self.leaders is None else self.leaders

    @property
    def n_confirming_runs(self) -> int:
        return min(self.n_leaders, self.most_trials or self.n_leaders) * self.leader_seeds

    @property
    def leaves_trials_open(self) -> bool:
        """Whether a calibration is free to choose its own trials, and how many."""
        is_plain = (self.sampler, self.scope, self.pruner) == ("guided", "cell", "none")
        return is_plain and not (self.trials or self.minutes or self.objects.callbacks)

    def first_schedule(self, stages: Sequence[Stage]) -> Schedule:
        return self.space.schedule("trial_0", self.space.nearest(self.start_schedule(stages), stages), stages)

    @cached_property
    def _start_recipe(self) -> Formula | None:
        """Where the knobs other than dropout start."""
        if self._start_formula and self._start_formula.knobs:
            return self._start_formula
        return load_formula("tuned").formula if self.space.is_joint else None

    def start_schedule(self, stages: Sequence[Stage]) -> Schedule:
        if self._given_starts:
            return self._given_starts[0]
        rates, has_own_rates = self.start_rates(stages), bool(self.start) or self.family == "fitted"
        if not (has_own_rates or grows(stages)):
            rates = [fmean(rates)] * len(rates)
        recipe = self._start_recipe.schedule(stages, "start") if self._start_recipe else Schedule("start", rates)
        low, high = self.space.searched.get("lr", (0, math.inf))
        # A range that leaves out the shipped learning rate is for a model unlike those that it was fitted on.
        if not (self._start_recipe is self._start_formula or low <= (recipe.lr or low) <= high):
            return Schedule("start", rates)
        # A recipe's rates are low because its weight decay is high.
        return recipe if "weight_decay" in self.knobs and not has_own_rates else replace(recipe, dropout=tuple(rates))

    def start_facts(self, stages: Sequence[Stage]) -> dict[str, Any]:
        """What a folder's search must keep to."""
        if self._given_starts:
            return {"starting schedules": [of.definition() for of in self._given_starts]}
        knobs = self._start_formula.knob_values(stages) if self._start_formula else {}
        return {"starting rates": self.start_rates(stages)} | {f"starting {name}": of for name, of in knobs.items()}

    def start_rates(self, stages: Sequence[Stage]) -> list[float]:
        formula = self._start_formula
        return formula.rates(stages) if formula and formula.coefficients else self.chosen.default_start(stages)
