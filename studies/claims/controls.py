"""The controls of a holdout, each tuned by a search of its own on the selection seeds.

The search is a compass search with no fixed range. It steps out along every knob in which its best point has no
neighbour on one side, until that point is enclosed. It then narrows the bracket about the rate, while that pays.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any

from dropout_decay.model.run import mean_losses
from dropout_decay.schedules.knobs import HIGHEST_RATE, KNOBS
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.cell import Cell
from dropout_decay.search.runs.runner import Program, Request, Runner

CONTROLS = ("best_static", "static_off_last", "linear_decay")
RECIPE_CONTROLS = ("tuned_static", "tuned_off_last")
_RATE_STEP = 0.06
_LEAST_SAVING = 0.002  # nats
_DECAY_OVER_STATIC = 1.5  # the usual ratio of their best mean rates
_MOST_ROUNDS = 24
_DECAY_AFTER_NONE = 0.1

Point = tuple[float, ...]


def rates_beyond(best: float, tried: Collection[float], highest: float = HIGHEST_RATE) -> list[float]:
    """What extends a grid whose best rate is at its edge."""
    below = [round(max(best - _RATE_STEP, best / 2), 3) if best > 0.02 else 0.0] if best == min(tried) else []
    above = [round(min(best + _RATE_STEP, highest), 3)] if best == max(tried) else []
    return [rate for rate in below if rate < best] + [rate for rate in above if rate > best]


def rate_between(best: float, losses: Mapping[float, float]) -> list[float]:
    """The bottom of the parabola through the best rate and its two neighbours, unless it would save too little."""
    below, above = [rate for rate in losses if rate < best], [rate for rate in losses if rate > best]
    if not (below and above):
        return []
    left, right = max(below) - best, min(above) - best
    left_slope, right_slope = ((losses[rate] - losses[best]) / (rate - best) for rate in (max(below), min(above)))
    bend = (right_slope - left_slope) / (right - left)
    step = (left - left_slope / bend) / 2 if 0 < bend < math.inf else 0
    rate = round(best + step, 2)
    return [rate] if step and bend * step**2 > _LEAST_SAVING and rate not in losses else []


def _multiples_beyond(name: str, best: float, tried: Collection[float]) -> list[float]:
    knob = KNOBS[name]
    below = [best / knob.factor] if best == min(tried) and best else []
    above = [min(best * knob.factor or _DECAY_AFTER_NONE, knob.high)] if best == max(tried) else []
    return [value for value in below + above if value != best]


def control_rates(name: str, rate: float, n_stages: int) -> list[float]:
    if name.endswith("off_last"):
        return [rate] * (n_stages - 1) + [0.0]
    if name == "linear_decay" and n_stages > 1:
        return [min(2 * rate, HIGHEST_RATE) * (1 - stage / (n_stages - 1)) for stage in range(n_stages)]
    return [rate] * n_stages


@dataclass(eq=False)
class Control:
    """A point has its rate, and then a value for each of `knobs`."""

    name: str
    n_stages: int
    starts: Sequence[Point]
    knobs: Mapping[str, float] = field(default_factory=dict)
    """The candidate's values, apart from its rates."""
    sites: tuple[float, ...] = KNOBS["sites"].default
    losses: dict[Point, float] = field(default_factory=dict)
    runs: list[str] = field(default_factory=list)
    _centre: Point | None = None

    @property
    def best(self) -> Point:
        return min(self.losses, key=self.losses.__getitem__)

    @property
    def highest_rate(self) -> float:
        return HIGHEST_RATE / max(self.sites) / (2 if self.name == "linear_decay" and self.n_stages > 1 else 1)

    def schedule(self, point: Point, name: str | None = None) -> Schedule:
        values = dict(zip(self.knobs, point[1:], strict=True))
        if "lr" in values and "weight_decay" in values:
            # AdamW decays by their product, so a step in the learning rate alone keeps that.
            values["weight_decay"] *= self.knobs["lr"] / values["lr"]
        rounded = {key: float(f"{value:.6g}") for key, value in values.items()}
        knobs: dict[str, Any] = {
            key: [value] * self.n_stages if KNOBS[key].by_stage else value for key, value in rounded.items()
        }
        label = "_".join(
            [self.name.removeprefix("best_"), f"{point[0]:.10g}", *(f"{of:.3g}" for of in values.values())]
        )
        return Schedule(name or label, control_rates(self.name, point[0], self.n_stages), sites=self.sites, **knobs)

    @property
    def tuned(self) -> Schedule:
        return self.schedule(self.best, self.name)

    def _lines(self, centre: Point, points: Collection[Point]) -> Iterator[list[Point]]:
        """For each coordinate, the points that differ from `centre` in that alone."""
        for axis in range(len(centre)):
            yield [of for of in points if of[:axis] + of[axis + 1 :] == centre[:axis] + centre[axis + 1 :]]

    def _beyond(self, centre: Point, points: Collection[Point]) -> list[Point]:
        steps: list[Callable[[float, list[float]], list[float]]] = [partial(rates_beyond, highest=self.highest_rate)]
        steps += (partial(_multiples_beyond, name) for name in self.knobs)
        return [
            (*centre[:axis], value, *centre[axis + 1 :])
            for axis, (step, line) in enumerate(zip(steps, self._lines(centre, points), strict=True))
            for value in step(centre[axis], [of[axis] for of in line])
        ]

    def untried(self) -> list[Point]:
        if not self.losses:
            self._centre = self.starts[0]
            return [*self.starts, *(self._beyond(self._centre, self.starts) if len(self.starts) == 1 else ())]
        if self._centre:
            # The steps that helped, taken together, often save a round.
            lines, self._centre = self._lines(self._centre, self.losses), None
            together = tuple(min(line, key=self.losses.__getitem__)[axis] for axis, line in enumerate(lines))
            if together not in self.losses:
                return [together]
        self._centre = self.best
        if beyond := self._beyond(self.best, self.losses):
            return beyond
        by_rate = {of[0]: self.losses[of] for of in next(self._lines(self.best, self.losses))}
        return [(rate, *self.best[1:]) for rate in rate_between(self.best[0], by_rate)]

    def notes(self) -> list[str]:
        is_open = self._beyond(self.best, self.losses) or self.best[0] >= round(self.highest_rate, 3)
        edge = (
            f"the best {self.name} is at an end of the range that was searched, so the gain over it may be overstated."
        )
        return [edge] if is_open else []


def _tune(runner: Runner, cell: Cell, controls: Sequence[Control], seeds: Sequence[int]) -> Program[None]:
    """All in one request, so that they stack."""
    for _ in range(_MOST_ROUNDS):
        if not (asked := [(control, point) for control in controls for point in control.untried()]):
            return
        request = Request(cell, [control.schedule(point) for control, point in asked], seeds, "selection")
        runner.expect(cell, len(asked) * len(seeds))
        (trained,) = yield [request]
        for (control, point), by_seed, ids in zip(asked, trained, request.ids(), strict=True):
            control.losses[point] = mean_losses(by_seed)[-1]
            control.runs += ids


def _optimizer_knobs(schedule: Schedule) -> dict[str, float]:
    knobs = {name: value for name, value in schedule.others if KNOBS[name].modifies != "dropout"}
    return {name: fmean(value) if isinstance(value, tuple) else value for name, value in knobs.items()}


def planned_selection(candidates: Sequence[Schedule], rates: Collection[float]) -> int:
    """The schedules that `tune_controls` tries, if each search takes one round beyond its first."""
    recipes = [of for of in candidates if of.varies_other_knobs]
    plain = max(len(set(rates)), 4) + 4 * (len(CONTROLS) - 1) * (len(recipes) < len(candidates))
    return plain + sum(len(RECIPE_CONTROLS) * (5 + 4 * len(_optimizer_knobs(of))) for of in recipes)


def tune_controls(
    runner: Runner, cell: Cell, candidates: Sequence[Schedule], rates: Collection[float], seeds: Sequence[int]
) -> Program[tuple[Control, list[list[Control]]]]:
    """The best static rate under the protocol's own optimizer, and each candidate's controls."""
    n_stages = len(cell.stages)
    runner.expect(cell, -planned_selection(candidates, rates) * len(seeds))
    static, tuned = Control(CONTROLS[0], n_stages, [(rate,) for rate in sorted(set(rates))]), {}
    for of in candidates:
        if of.varies_other_knobs:
            knobs = _optimizer_knobs(of)
            start = round(min(fmean(of.dropout), HIGHEST_RATE / max(of.sites)), 3), *knobs.values()
            tuned[of] = Control(RECIPE_CONTROLS[0], n_stages, [start], knobs, of.sites)
    yield from _tune(runner, cell, [static, *tuned.values()], seeds)

    # These start near the static winners, on the same steps, so that they share stages with those that were tried.
    def after(first: Control, name: str) -> Control:
        control = Control(name, n_stages, [], first.knobs, first.sites)
        rate = round(_DECAY_OVER_STATIC * first.best[0], 3) if name == "linear_decay" else first.best[0]
        control.starts = [(min(rate, control.highest_rate), *first.best[1:])]
        return control

    plain = [static, *(after(static, name) for name in CONTROLS[1:])]
    controls = [[tuned[of], after(tuned[of], RECIPE_CONTROLS[1])] if of in tuned else plain for of in candidates]
    yield from _tune(runner, cell, list(dict.fromkeys(chain(*(of[1:] for of in controls)))), seeds)
    return static, controls
