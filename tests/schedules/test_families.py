"""One suite that every family must pass."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dropout_decay import Protocol
from dropout_decay.schedules.families import all_families, make_family
from dropout_decay.schedules.formula.frozen import FrozenFormula
from dropout_decay.schedules.formula.terms import PUBLISHED, Formula

STAGES = Protocol().stages
VARIANTS = [*map(make_family, all_families()), make_family("anchors", monotone=True, rate=(0.1, 0.2))]


def draw_values(data, family, stages):
    return {name: data.draw(st.floats(*bounds)) for name, bounds in family.ranges(stages).items()}


@pytest.mark.parametrize("family", VARIANTS, ids=repr)
@given(data=st.data(), n_stages=st.integers(1, 5))
def test_every_point_in_range_gives_valid_rates(family, data, n_stages):
    stages = STAGES[:n_stages]
    rates = family.rates(draw_values(data, family, stages), stages)
    assert len(rates) == n_stages
    assert all(0 <= rate < 1 for rate in rates)


@pytest.mark.parametrize(
    "family", [*map(make_family, ("pressure", "anchors", "fitted")), make_family("anchors", monotone=True)], ids=repr
)
def test_a_study_starts_from_the_published_formula(family):
    first_trial = family.nearest(family.default_start(STAGES), STAGES)
    assert family.rates(first_trial, STAGES) == pytest.approx(PUBLISHED.rates(STAGES))


@given(st.data())
def test_monotone_anchors_never_rise(data):
    family = make_family("anchors", monotone=True, rate=(0.05, 0.6))
    rates = family.rates(draw_values(data, family, STAGES), STAGES)
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] >= 0.05


@pytest.mark.parametrize("family", [family for family in VARIANTS if family.sets_rates], ids=repr)
@given(data=st.data())
def test_a_schedule_survives_the_round_trip(family, data):
    rates = family.rates(draw_values(data, family, STAGES), STAGES)
    assert family.rates(family.nearest(rates, STAGES), STAGES) == pytest.approx(rates, abs=1e-12)


@pytest.mark.parametrize("family", VARIANTS, ids=repr)
@pytest.mark.parametrize("rates", [[0.0] * 5, [0.9] * 5, [0.0, 0.2, 0.5, 0.1, 0.8], [0.25]], ids=str)
def test_the_nearest_values_are_in_range(family, rates):
    stages = STAGES[: len(rates)]
    values, ranges = family.nearest(rates, stages), family.ranges(stages)
    assert values.keys() == ranges.keys()
    assert all(low <= values[name] <= high for name, (low, high) in ranges.items())


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("static", {}, [0.32] * 5),
        ("anchors", {}, [0.7, 0.2, 0.4, 0.0, 0.1]),
        ("anchors", {"monotone": True}, [0.7, 0.3, 0.3, 0.05, 0.05]),
    ],
)
def test_a_schedule_out_of_reach_gives_the_nearest(name, options, expected):
    family = make_family(name, **options)
    assert family.rates(family.nearest([0.9, 0.2, 0.4, 0.0, 0.1], STAGES), STAGES) == pytest.approx(expected)


def test_the_published_rates_give_the_published_coefficients():
    values = make_family("pressure").nearest(PUBLISHED.rates(STAGES), STAGES)
    assert values == {**PUBLISHED.coefficients, "floor": PUBLISHED.floor, "ceiling": PUBLISHED.ceiling}


@pytest.mark.parametrize(
    ("family", "values"),
    [
        (make_family("fitted"), {"gain": 1.3, "offset": -0.06}),
        (make_family("fitted", gain=(0.8, 0.8)), {"gain": 0.8, "offset": 0.05}),
        (make_family("pressure"), {"capacity": 0.2, "repetition": 0.4, "intercept": -0.35, "floor": 0, "ceiling": 0.7}),
    ],
    ids=repr,
)
def test_least_squares_finds_a_schedule_within_the_family(family, values):
    rates = family.rates(values, STAGES)
    assert family.rates(family.nearest(rates, STAGES), STAGES) == pytest.approx(rates, abs=1e-4)


def test_the_fitted_family_starts_from_its_own_formula(tmp_path):
    formula = Formula(coefficients={"repetition": 0.2, "intercept": 0.1}, floor=0, ceiling=0.6)
    FrozenFormula(formula=formula).save(tmp_path / "formula.json")
    family = make_family("fitted", formula=str(tmp_path))
    assert family.default_start(STAGES) == formula.rates(STAGES)
    assert family.nearest(formula.rates(STAGES), STAGES) == {"gain": 1.0, "offset": 0.0}
