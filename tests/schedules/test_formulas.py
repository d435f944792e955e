import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dropout_decay import InputError, Protocol, load_formula, schedule
from dropout_decay.schedules.formula.frozen import SHIPPED, FrozenFormula
from dropout_decay.schedules.formula.terms import PUBLISHED, TERMS, check_form
from dropout_decay.schedules.schedule import Stage


@pytest.mark.parametrize(
    ("model", "params", "rates"),
    [
        ("18x8x256", 16_252_928, [0.297, 0.250, 0.173, 0.083, 0.020]),
        ("8x8x384", 17_301_504, [0.301, 0.254, 0.177, 0.087, 0.020]),
        ("12x8x320", 17_367_040, [0.301, 0.255, 0.177, 0.087, 0.020]),
    ],
)
def test_the_published_rates(model, params, rates):
    report = schedule("published", models=model)
    assert (report.models[0].params, report.notes) == (params, [])
    assert [round(rate, 3) for rate in report.dropout] == rates


@given(st.lists(st.floats(-10, 10), min_size=3, max_size=3))
def test_freezing_keeps_every_bit(tmp_path_factory, values):
    frozen = FrozenFormula(
        formula=PUBLISHED.replace(coefficients=dict(zip(PUBLISHED.coefficients, values, strict=True)))
    )
    path = tmp_path_factory.mktemp("frozen") / "formula.json"
    frozen.save(path)
    assert load_formula(path) == frozen


@pytest.fixture
def saved(tmp_path):
    FrozenFormula(formula=PUBLISHED).save(tmp_path / "formula.json")
    return tmp_path / "formula.json"


def test_a_file_that_was_only_reformatted_still_loads(saved):
    text = json.dumps(json.loads(saved.read_text()), sort_keys=True, indent=8)
    saved.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_formula(saved).formula == PUBLISHED


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace("0.154", "0.155"), "content hash"),
        (lambda text: text[:-20], "cut short"),
        (lambda text: "[1, 2]", "not a frozen formula"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 3'), "format version 3"),
        (lambda text: "[" * 100_000 + "]" * 100_000, "nested more than 32 levels"),
        (lambda text: text.replace('"floor": ', '"floor": ' + "9" * 5000), "over 100 digits"),
    ],
)
def test_a_changed_file_is_refused(saved, damage, message):
    saved.write_text(damage(saved.read_text()))
    with pytest.raises(InputError, match=message):
        load_formula(saved)


STAGE = Stage(params=100_000, unique_tokens=1000, sampled_tokens=10_000, number=1, n_stages=4, difficulty=2.0)


def test_each_terms_value():
    run = [STAGE, replace(STAGE, unique_tokens=10_000, sampled_tokens=10**7, number=4, tokens_per_step=20_480)]
    assert {name: term.value(STAGE, run) for name, term in TERMS.items()} == {
        **{"excess-difficulty": -0.5, "log-growing-epochs": pytest.approx(2.30103)},
        **{"log-params": -1, "log-tokens": 1, "log-epochs": 3, "log-growth": 1, "log-batch": 1},
        **{"growth-ahead": 1, "fully-grown": 0},
        "capacity": 2,
        "repetition": 1,
        "saturating_repeats": 0.4,
        "last_stage": 0,
        "time_left": 0.75,
        "difficulty": -0.5,
        "intercept": 1,
    }
    assert [TERMS[name].value(run[1], run) for name in ("last_stage", "fully-grown", "growth-ahead")] == [1, 1, 0]


def test_a_formula_with_difficulty_asks_for_a_corpus():
    formula = PUBLISHED.replace(coefficients={"difficulty": 0.2, "intercept": 0.3})
    assert formula.uses_corpus and not PUBLISHED.uses_corpus
    assert formula.rates([STAGE]) == pytest.approx([0.2])
    with pytest.raises(InputError, match="--corpus"):
        formula.rates([replace(STAGE, difficulty=None)])


def test_a_ramp_reaches_the_schedule_and_the_text():
    ramped = PUBLISHED.replace(ramp=0.5)
    assert ramped.schedule([STAGE], "ramped").ramp == 0.5
    assert "ramp of 0.5" in str(ramped) and "ramp" not in str(PUBLISHED)


def test_a_form_is_checked_and_put_in_order():
    assert check_form(["last_stage", "capacity", "capacity"]) == ("capacity", "last_stage", "intercept")
    with pytest.raises(InputError, match="Did you mean 'last_stage'"):
        check_form(["laststage"])
    with pytest.raises(InputError, match="a list of one or more terms"):
        check_form("capacity")


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_formulas_need_no_corpus(name):
    assert len(load_formula(name).formula.schedule(Protocol().stages, name).dropout) == 5


def test_the_published_formula_says_when_it_is_used_beyond_its_experiments():
    (note,) = schedule("published", "quick").notes
    assert "params is 229,376, tested on 16,252,928 to 17,367,040" in note
