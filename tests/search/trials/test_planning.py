"""Calibrations that choose their own trials, on made-up losses whose best formula is known."""

import random
from functools import partial

import numpy as np
import pytest

import dropout_decay as dd
from dropout_decay.schedules.formula.terms import Formula
from dropout_decay.search.samplers.belief import Prior
from dropout_decay.search.samplers.design import Design, DesignCell, Offer

TRUTH = Formula(coefficients={"capacity": 0.25, "repetition": 0.3, "intercept": -0.35}, floor=0, ceiling=0.7)
CAPS = [4000, 8000, 16_000, 32_000]
SIZES = [(100_000, 40_000), (100_000, 120_000), (200_000, 60_000), (400_000, 40_000), (800_000, 150_000)]


def excess(rates, stages):
    away = np.subtract(rates, TRUTH.rates(stages))
    return 1.6 * away @ Prior(rates).curvature @ away


def stages_of(params, tokens):
    return [dd.Stage(params, cap, tokens * number, number, len(CAPS)) for number, cap in enumerate(CAPS, 1)]


def train(schedule, seed, sizes):
    loss = 4 + excess(schedule.dropout, stages_of(*sizes)) + random.Random(str([schedule, seed])).gauss(0, 0.002)
    if schedule.lr:
        loss += 0.2 * np.log10(schedule.lr / (0.004 * (sizes[0] / 1e5) ** -0.7)) ** 2
    return [5, 5, 5, loss]


def calibrate(folder, **search):
    given = {"model": "net", "corpus": "mine", "unique_tokens": CAPS}
    cells = [dd.OwnCell(partial(train, sizes=of), params=of[0], stage_tokens=of[1], **given) for of in SIZES]
    return dd.calibrate(dd.Study(search=search), cells=cells, output_dir=folder, cache_gib=0)


def trials_of(report):
    return [[trial.params for trial in of.study.trials] for of in report.studies]


@pytest.mark.parametrize("seed", range(3))
def test_a_third_of_the_cost_finds_the_formula_and_goes_to_the_cheap_cells(tmp_path, seed):
    report = calibrate(tmp_path, seed=seed)
    counts, costs = [of.trials for of in report.studies], np.prod(SIZES, 1)
    assert min(counts) == counts[-1] == 4 < counts[0] and counts @ costs < 24 * costs.sum() / 3
    unseen = stages_of(300_000, 90_000)
    assert excess(report.fit.fitted.rates(unseen), unseen) < 0.002
    assert set(dd.load_results(tmp_path).runs.role) == {"search"}


def test_it_resumes_and_extends_with_the_trials_of_an_unbroken_one(tmp_path):
    brief, whole = calibrate(tmp_path / "a", least_saving=1), calibrate(tmp_path / "b")
    assert [of.trials for of in brief.studies] == [4] * len(SIZES)
    assert trials_of(calibrate(tmp_path / "a")) == trials_of(whole)
    assert calibrate(tmp_path / "a").stages_trained == 0


def test_a_budget_of_trials_is_spent_in_every_cell(tmp_path):
    assert [of.trials for of in calibrate(tmp_path, trials=6).studies] == [6] * len(SIZES)


def test_other_knobs_are_planned_too(tmp_path):
    formula = calibrate(tmp_path, knobs={"lr": (3e-4, 3e-2)}).fit.fitted
    assert formula.schedule(stages_of(300_000, 90_000), "").lr == pytest.approx(0.004 * 3**-0.7, rel=0.25)


@pytest.mark.parametrize("loss", [np.inf, 4.0])
def test_a_design_ends_whatever_the_losses_and_however_few_runs_are_offered(loss):
    def cell(sizes):
        prior, rates = Prior([0.2] * 4), np.random.default_rng(0).uniform(0, 0.5, (6, 4))

        def offer(_):
            of.left = [row for row in rates if not any((row == point).all() for point in of.points)]
            return Offer(np.reshape(of.left, (-1, 4)), np.ones(len(of.left)))

        return (of := DesignCell(stages_of(*sizes), prior.coordinates, prior.start, prior.curvature, offer))

    design, openings = Design(cells := list(map(cell, SIZES[::-1])), 4, 1e-9, 24), []
    while chosen := design.next_round():
        for of, rows in chosen.items():
            openings += [of.run_cost] * (not of.points)
            of.points += [of.left[row] for row in rows]
            of.losses += [loss] * len(rows)
    assert openings == sorted(of.run_cost for of in cells)
    assert [len(of.losses) for of in cells] == [6] * len(SIZES) and np.isfinite(design.regret)


@pytest.mark.parametrize("batch", [16, 32])
def test_a_batch_that_does_not_divide_the_most_trials_stops_at_them_and_resumes(tmp_path, batch):
    assert max(of.trials for of in calibrate(tmp_path, batch=batch, least_saving=1e-9).studies) == 24
    assert calibrate(tmp_path, batch=batch, least_saving=1e-9).stages_trained == 0
