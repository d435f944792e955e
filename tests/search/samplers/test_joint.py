"""The joint sampler, on real Optuna studies of made-up losses, and the spaces that it searches."""

import json
import math

import numpy as np
import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dropout_decay.schedules.schedule import Schedule, Stage
from dropout_decay.search.samplers.base import distributions_of
from dropout_decay.search.samplers.choice import Samplers
from dropout_decay.search.samplers.joint import JointSampler
from dropout_decay.search.settings import SearchSettings

LR = {"lr": (1e-3, 1e-2)}
DECAY = {"weight_decay": {"scale": 3}}
SCALARS = {"ramp": (-1, 1), "embedding": (0, 2), "attention": (0, 2), "warmup": (0, 0.1), "cooldown": (0, 1)} | LR


def make_stages(count):
    return [Stage(200_000, 2000 << place, 51_200 * (place + 1), place + 1, count) for place in range(count)]


def final_loss(schedule):
    """Unlike the prior in its weights and its cross terms, and lowest far from the start."""
    rates = np.subtract(schedule.dropout, np.linspace(0.25, 0.05, len(schedule.dropout)))
    decays = np.sqrt(schedule.weight_decay or 1.0) - 0.8
    return 4 + float(np.mean(rates**2) + 0.4 * np.mean(decays**2)) + 0.08 * math.log((schedule.lr or 7e-3) / 7e-3) ** 2


class Search:
    def __init__(self, knobs, n_stages=5, *, is_control=False, **settings):
        settings, self.stages = SearchSettings(knobs=knobs, **settings), make_stages(n_stages)
        self.space = settings.space.static_control(self.stages) if is_control else settings.space
        self.samplers = Samplers(settings, self.space, self.stages, settings.start_schedule(self.stages), "study")
        self.study = optuna.create_study()

    def schedule(self, trial):
        return self.space.schedule("trial", trial.params, self.stages)

    def ask(self):
        self.study.sampler = self.samplers.for_trial(len(self.study.get_trials(deepcopy=False)))
        assert isinstance(self.study.sampler, JointSampler)
        return self.study.ask(distributions_of(self.space.ranges(self.stages)))

    def run(self, n_trials, batch=4, loss=final_loss):
        for _ in range(n_trials // batch):
            for trial in [self.ask() for _ in range(batch)]:
                self.study.tell(trial, loss(self.schedule(trial)))
        return self

    @property
    def definitions(self):
        return [json.dumps(self.schedule(trial).definition()) for trial in self.study.trials]


@pytest.mark.parametrize("is_control", [False, True])
@pytest.mark.parametrize(("batch", "seed"), [(1, 0), (4, 1), (4, 2)])
def test_sixteen_trials_get_most_of_the_way_down(is_control, batch, seed):
    search = Search(LR | DECAY, is_control=is_control, seed=seed).run(16, batch)
    lowest = 4.005 if is_control else 4  # what one rate for all stages must lose
    assert search.study.best_value - lowest < (search.study.trials[0].value - lowest) / 4


@pytest.mark.parametrize(
    ("family", "knobs", "n_stages"),
    [
        ("anchors", SCALARS | DECAY, 1),
        ("anchors", SCALARS | DECAY, 8),
        ("pressure", LR, 5),
        ("fitted", {"weight_decay": {"family": "fitted"}}, 5),
        ("static", {"cooldown": (0, 1)}, 3),
    ],
)
def test_every_kind_of_space_gets_new_schedules(family, knobs, n_stages):
    assert len(set(Search(knobs, n_stages, family=family).run(8).definitions)) == 8


def test_pinned_parameters_stay_while_the_rest_are_searched():
    pinned = {"family": "static", "options": {"rate": (0, 0)}}
    search = Search(LR | {"weight_decay": pinned}, **pinned).run(8)
    assert {(of.dropout, of.weight_decay) for of in map(search.schedule, search.study.trials)} == {((0,) * 5,) * 2}
    assert search.study.best_params["lr"] == pytest.approx(7e-3, rel=0.2)


def test_it_reaches_a_bottom_that_lies_beyond_the_range():
    search = Search({"lr": (1e-3, 2e-3)} | DECAY, is_control=True).run(16)
    assert ("lr", 2e-3) in search.space.at_edges(search.study.best_params, search.stages)


def test_a_proposal_depends_on_the_history_alone():
    unbroken, resumed = Search(LR | DECAY).run(12), Search(LR | DECAY)
    resumed.study.add_trials(unbroken.study.trials[:8])
    assert resumed.run(4).definitions == unbroken.definitions


def test_it_steers_clear_of_divergence():
    search = Search(LR | DECAY).run(24, loss=lambda of: math.inf if of.lr > 5e-3 else final_loss(of))
    values = [trial.value for trial in search.study.trials]
    assert 1 <= values.count(math.inf) <= 8
    assert min(values) < values[0]


def test_it_goes_on_when_every_run_diverges():
    assert len(set(Search(LR | DECAY).run(8, loss=lambda of: math.inf).definitions)) == 8


@given(ends=st.lists(st.integers(0, 90), min_size=2, max_size=2), family=st.sampled_from(["static", "anchors"]))
def test_the_control_tunes_weight_decay_over_the_range_that_was_given(ends, family):
    bounds = min(ends) / 100, max(ends) / 100
    search = Search({"weight_decay": {"family": family, "options": {"rate": bounds}}}, is_control=True)
    assert search.space.ranges(search.stages)["weight_decay_rate"] == bounds


def test_only_an_end_that_could_be_moved_is_an_edge():
    search = Search(SCALARS | DECAY, is_control=True)
    ranges = search.space.ranges(search.stages)

    def edges(end):
        return dict(search.space.at_edges({name: bounds[end] for name, bounds in ranges.items()}, search.stages))

    assert edges(0) == {"lr": 1e-3}
    assert edges(1) == {name: ranges[name].high for name in ranges.keys() - {"cooldown"}}
    assert not list(search.space.at_edges(search.space.nearest(Schedule("", [0.2] * 5), search.stages), search.stages))
