import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dropout_decay import InputError, load_formula, schedule
from dropout_decay.schedules.formula import PUBLISHED
from dropout_decay.schedules.frozen import FrozenFormula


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
    assert report.models[0].params == params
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
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "format version 2"),
    ],
)
def test_a_changed_file_is_refused(saved, damage, message):
    saved.write_text(damage(saved.read_text()))
    with pytest.raises(InputError, match=message):
        load_formula(saved)
