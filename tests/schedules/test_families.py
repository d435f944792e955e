"""One suite that every family must pass."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dropout_decay import InputError, Protocol
from dropout_decay.schedules import families
from dropout_decay.schedules.families import all_families, make_family
from dropout_decay.schedules.families.anchors import parse_anchor_decay
from dropout_decay.schedules.formula import PUBLISHED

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


def test_a_new_family_takes_one_file(tmp_path, monkeypatch):
    (tmp_path / "halved.py").write_text(
        "from dropout_decay.schedules.families.static import Static\n\n\nclass Halved(Static):\n    name = 'halved'\n"
    )
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    assert type(make_family("halved")).__name__ == "Halved"
    del sys.modules[f"{families.__name__}.halved"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("presure", {}, "Did you mean 'pressure'"),
        ("anchors", {"monotonic": True}, "Did you mean 'monotone'"),
        ("static", {"rate": (0.5, 0.1)}, r"\[low, high\]"),
        ("static", {"rate": (0.0, 1.0)}, "less than 1"),
        ("fitted", {"formula": "absent.json"}, "Cannot read the formula"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(InputError, match=message):
        make_family(name, **options)


def test_anchors_may_come_in_any_order():
    schedule = parse_anchor_decay("mine: 20=0.1, 10=0.3", [10, 20])
    assert (schedule.name, schedule.dropout) == ("mine", (0.3, 0.1))
