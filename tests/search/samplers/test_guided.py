"""The guided sampler, on real Optuna studies of made-up losses."""

import itertools
import math
from collections import Counter

import numpy as np
import optuna
import pytest
from optuna.distributions import FloatDistribution
from optuna.trial import TrialState, create_trial
from scipy import stats

from dropout_decay import InputError
from dropout_decay.schedules.families import all_families, make_family
from dropout_decay.schedules.families.family import Family, Range
from dropout_decay.schedules.formula.terms import PUBLISHED
from dropout_decay.schedules.schedule import Schedule, Stage
from dropout_decay.search.samplers.belief import Belief, Prior, _log_unit_improvement
from dropout_decay.search.samplers.guided import GuidedSampler, neighbour_start


class Straight(Family):
    """A family that offers only what it must."""

    name = "straight"

    def ranges(self, stages):
        return {"first": Range(0, 0.7), "last": Range(0, 0.3)}

    def rates(self, values, stages):
        return np.linspace(values["first"], values["last"], len(stages)).tolist()


ANCHORS, MONOTONE, STATIC = make_family("anchors"), make_family("anchors", monotone=True), make_family("static")
FAMILIES = [*map(make_family, all_families()), MONOTONE, Straight()]


def corrected(rates, stages, neighbours):
    found = [(theirs, Schedule("", start), Schedule("", best)) for theirs, start, best in neighbours]
    return list(neighbour_start(Schedule("", rates), stages, found).dropout)


def make_stages(count, params=200_000):
    caps = np.geomspace(2000, 32000, count).astype(int).tolist()
    return [Stage(params, cap, number * 256_000 // count, number, count) for number, cap in enumerate(caps, 1)]


def quadratic(optimum):
    return lambda rates: 4 + 1.5 * float(np.mean(np.subtract(rates, optimum) ** 2))


def final_loss(rates):
    return quadratic(np.linspace(0.55, 0.05, len(rates)))(rates)


class Search:
    def __init__(self, family=ANCHORS, n_stages=5, *, seed=0, levels=None, enqueue=True):
        self.family, self.stages, self.seed, self.levels = family, make_stages(n_stages), seed, levels
        self.start = PUBLISHED.rates(self.stages)
        self.space = {name: FloatDistribution(*bounds) for name, bounds in family.ranges(self.stages).items()}
        self.study = optuna.create_study()
        if enqueue:
            self.study.enqueue_trial(family.nearest(self.start, self.stages))

    def rates(self, trial):
        return tuple(round(rate, 6) for rate in self.family.rates(trial.params, self.stages))

    @property
    def schedules(self):
        return [self.rates(trial) for trial in self.study.get_trials(deepcopy=False)]

    def ask(self):
        seed = 1000 * self.seed + len(self.study.get_trials(deepcopy=False))
        self.study.sampler = GuidedSampler(self.family, self.stages, self.start, seed=seed, levels=self.levels)
        return self.study.ask(self.space)

    def run(self, n_trials, loss=final_loss, batch=1):
        for _ in range(n_trials // batch):
            for trial in [self.ask() for _ in range(batch)]:
                self.study.tell(trial, loss(self.rates(trial)))
        return self


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
@pytest.mark.parametrize(("n_stages", "batch"), [(1, 1), (5, 16), (20, 4)])
def test_every_family_gets_new_schedules(family, n_stages, batch):
    assert len(set(Search(family, n_stages).run(16, batch=batch).schedules)) == 16


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_it_finds_a_optimum_that_lies_away_from_the_start(family):
    search = Search(family)
    loss = quadratic(family.rates(family.nearest(np.add(search.start, 0.1).tolist(), search.stages), search.stages))
    first, *others = (trial.value - 4 for trial in search.run(24, loss).study.trials)
    assert min(others) < first / 3


@pytest.mark.parametrize("family", [ANCHORS, MONOTONE], ids=repr)
@pytest.mark.parametrize("batch", [1, 8])
def test_it_branches_without_collapsing_onto_one_beginning(family, batch):
    schedules = Search(family).run(16, batch=batch).schedules
    n_trained = len({rates[:end] for rates in schedules for end in range(1, 6)})
    assert n_trained < 0.7 * 16 * 5
    assert max(Counter(rates[0] for rates in schedules).values()) <= 12


def test_a_beginning_gives_way_even_when_it_is_the_best():
    search = Search()
    schedules = search.run(12, lambda rates: final_loss(rates) + 0.3 * abs(rates[0] - search.start[0])).schedules
    assert sum(rates[0] != schedules[0][0] for rates in schedules) >= 4


@pytest.mark.parametrize("family", [ANCHORS, MONOTONE, STATIC], ids=repr)
def test_rates_are_levels_except_in_a_copied_beginning(family):
    levels = [0.45, 0.0, 0.1, 0.6, 0.22, 0.3, 0.95]
    first, *others = Search(family, levels=levels).run(7).schedules
    for rates in others:
        own = itertools.dropwhile(lambda pair: pair[0] == pair[1], zip(rates, first, strict=True))
        assert {rate for rate, _ in own} <= set(levels) - {0.95}


@pytest.mark.parametrize(("family", "size"), [(ANCHORS, 27), (MONOTONE, 10), (STATIC, 3)], ids=repr)
def test_it_repeats_only_once_the_levels_are_exhausted(family, size):
    search = Search(family, 3, levels=[0.0, 0.2, 0.6], enqueue=False).run(size + 1)
    assert len(set(search.schedules[:size])) == size
    assert search.schedules[-1] in search.schedules[:size]


def test_a_range_of_one_point_is_searched_without_complaint():
    assert set(Search(make_family("anchors", rate=(0.1, 0.1))).run(3).schedules) == {(0.1,) * 5}


@pytest.mark.parametrize("family", [ANCHORS, make_family("pressure")], ids=repr)
def test_a_proposal_depends_on_the_history_alone(family):
    unbroken, resumed = Search(family).run(12, batch=4), Search(family, enqueue=False)
    resumed.study.add_trials(unbroken.study.trials[:8])
    assert resumed.run(4, batch=4).schedules == unbroken.schedules


def test_it_steers_clear_of_divergence():
    search = Search().run(24, lambda rates: math.inf if rates[-1] > 0.2 else final_loss(rates))
    values = [trial.value for trial in search.study.trials]
    assert 1 <= values.count(math.inf) <= 4
    assert min(values) < values[0]


def test_it_goes_on_when_every_run_diverges():
    assert len(set(Search().run(6, lambda rates: math.inf).schedules)) == 6


def test_a_pruned_trial_is_not_repeated_and_its_early_loss_is_not_read():
    def schedules(early_loss):
        search = Search().run(3)
        trial = search.ask()
        trial.report(early_loss, 1)
        search.study.tell(trial, state=TrialState.PRUNED)
        return search.run(4).schedules

    assert schedules(0.0) == schedules(9.0)
    assert len(set(schedules(0.0))) == 8


def test_a_long_study_still_gets_a_good_new_schedule():
    search = Search(enqueue=False)
    for rates in np.random.default_rng(0).uniform(0, 0.7, (1000, 5)).tolist():
        params = ANCHORS.nearest(rates, search.stages)
        search.study.add_trial(create_trial(params=params, distributions=search.space, value=final_loss(rates)))
    losses = list(map(final_loss, search.run(3).schedules))
    assert len(set(search.schedules)) == 1003
    assert min(losses[-3:]) < np.quantile(losses, 0.01)


def test_other_parameters_are_sampled_too():
    search = Search()
    search.space["lr"] = FloatDistribution(1e-4, 1e-2, log=True)
    assert len({trial.params["lr"] for trial in search.run(4).study.trials[1:]}) == 3


def test_mistakes_are_named():
    stages = make_stages(2)
    with pytest.raises(InputError, match="1 rates for 2 stages"):
        GuidedSampler(ANCHORS, stages, [0.1], seed=0)
    with pytest.raises(InputError, match="No level"):
        GuidedSampler(ANCHORS, stages, [0.2, 0.1], seed=0, levels=[0.9])
    study = optuna.create_study(direction="maximize", sampler=GuidedSampler(ANCHORS, stages, [0.2, 0.1], seed=0))
    with pytest.raises(InputError, match="minimize"):
        study.ask({"rate_1": FloatDistribution(0, 0.7)})


def test_expected_improvement_matches_the_textbook_and_ranks_its_far_tail():
    z = np.linspace(-6, 6, 25)
    assert np.exp(_log_unit_improvement(z)) == pytest.approx(stats.norm.pdf(z) + z * stats.norm.cdf(z))
    assert (np.diff(_log_unit_improvement(-np.geomspace(10, 1000, 9))) < 0).all()


@pytest.mark.parametrize("depth", [0.4, 6.4])
def test_the_belief_recovers_the_optimum_at_any_depth(depth):
    rng, start, optimum = np.random.default_rng(0), [0.4, 0.3, 0.2], [0.5, 0.3, 0.1]
    rates = rng.uniform(0.05, 0.5, (40, 3))
    belief = Belief(Prior(start), rates, 4 + depth * Prior(optimum).height(rates), rates[:0])
    assert belief.draw_optima(500, rng).mean(0) == pytest.approx(optimum, abs=0.05)


def test_without_neighbours_the_start_is_the_formula():
    assert corrected([0.3, 0.1], make_stages(2), []) == [0.3, 0.1]


def test_a_neighbour_with_other_stages_corrects_the_start_along_the_run():
    first, middle, last = corrected([0.3, 0.2, 0.01], make_stages(3), [(make_stages(2), [0.3, 0.2], [0.4, 0.1])])
    assert 0.35 < first < 0.4
    assert (middle, last) == (pytest.approx(0.2), 0.0)


def test_a_near_cell_outweighs_a_far_one():
    near, far = (make_stages(1, 250_000), [0.3], [0.4]), (make_stages(1, 20_000_000), [0.3], [0.1])
    assert corrected([0.3], make_stages(1), [near, far])[0] > 0.36
    assert corrected([0.3], make_stages(1), [far])[0] == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_a_blind_batch_spreads_over_every_stage_for_a_fit_and_otherwise_shares_the_early_ones(seed):
    def blind(**options):
        search, batch = Search(), []
        for number in range(8):
            given = {"seed": 100 * seed + number, **options}
            search.study.sampler = GuidedSampler(ANCHORS, search.stages, search.start, **given)
            batch.append(ANCHORS.rates(search.study.ask(search.space).params, search.stages))
        return batch

    assert np.ptp(blind(for_a_fit=True), axis=0)[[0, 2, 4]].min() >= 0.1
    assert np.ptp(batch := blind(), axis=0)[[2, 4]].min() >= 0.1 and len(np.unique(batch, axis=0)) == 8
    assert len({tuple(rates[:end]) for rates in batch for end in range(1, 6)}) <= 0.6 * 8 * 5


@pytest.mark.parametrize("seed", range(3))
def test_one_run_that_fell_back_to_chance_does_not_lead_the_search_astray(seed):
    calls = itertools.count()
    search = Search(seed=seed).run(16, lambda rates: 6.9 if next(calls) == 5 else final_loss(rates), batch=4)
    assert search.study.best_value < 4.006
