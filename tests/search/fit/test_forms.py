import json

import pandas as pd
import pytest

from dropout_decay import InputError, load_formula
from dropout_decay.cli import display
from dropout_decay.schedules.formula.terms import PUBLISHED
from dropout_decay.studies.commands.fit import fit_and_freeze
from dropout_decay.studies.displayable import to_json
from tests.support import PLANTED_CELLS, planted_coverage, planted_table

PLAIN = PUBLISHED.replace(coefficients={"capacity": 0.2, "repetition": 0.2, "intercept": -0.15})
TABLE = planted_table(PLAIN, n_runs=16, noise=0.002)
FOUR_CELLS = [PLANTED_CELLS[index] for index in (0, 3, 5, 6)]


def plus(**terms):
    return PLAIN.replace(coefficients=PLAIN.coefficients | terms)


@pytest.fixture
def fit_table(tmp_path):
    def fit_on(table, **options):
        table.to_parquet(tmp_path / "results.parquet")
        return fit_and_freeze([tmp_path / "results.parquet"], tmp_path / "formula.json", **options)

    return fit_on


def of_corpora(formula, difficulties):
    tables = [
        planted_table(formula, FOUR_CELLS, n_runs=16, noise=0.002, seed=seed, difficulty=difficulty)
        for seed, difficulty in enumerate(difficulties)
    ]
    return pd.concat(table.assign(cell=f"corpus{number}/" + table.cell) for number, table in enumerate(tables))


@pytest.mark.parametrize("planted", [PLAIN, plus(last_stage=-0.12), plus(time_left=0.2, intercept=-0.25)], ids=str)
def test_a_planted_form_is_found(fit_table, planted):
    report = fit_table(planted_table(planted, noise=0.002))
    assert report.fitted.coefficients == pytest.approx(planted.coefficients, abs=0.02)
    assert [set(form.terms) for form in report.summary.forms if form.is_chosen] == [set(planted.coefficients)]


def test_cells_may_differ_in_their_number_of_stages(fit_table):
    planted = plus(last_stage=-0.12)
    protocols = [
        cell.replace(stream_token_caps=cell.stream_token_caps[: 2 + number % 3])
        for number, cell in enumerate(PLANTED_CELLS)
    ]
    fitted = fit_table(planted_table(planted, protocols, noise=0.002)).fitted
    assert fitted.coefficients == pytest.approx(planted.coefficients, abs=0.02)


def test_difficulty_is_found_among_three_corpora(fit_table):
    planted = plus(difficulty=0.2)
    report = fit_table(of_corpora(planted, [1.9, 2.3, 2.7]))
    assert report.fitted.coefficients == pytest.approx(planted.coefficients, abs=0.02)
    assert list(report.summary.forms[0].regret_leaving_out) == ["cells", "corpora"]


@pytest.mark.parametrize(
    ("table", "reason"),
    [(TABLE, "difficulty column"), (of_corpora(plus(difficulty=0.2), [1.9, 2.7]), "3 or more corpora")],
    ids=["no column", "two corpora"],
)
def test_difficulty_is_skipped_unless_it_can_be_identified(fit_table, table, reason):
    report = fit_table(table)
    assert not any("difficulty" in form.terms for form in report.summary.forms)
    assert reason in report.notes[-1]
    with pytest.raises(InputError, match=reason):
        fit_table(table, forms=[["capacity", "difficulty"]])


def test_given_forms_replace_the_built_in_ones(fit_table):
    report = fit_table(TABLE, forms=[["time_left", "capacity"]])
    assert [form.terms for form in report.summary.forms] == [("capacity", "time_left", "intercept")]
    with pytest.raises(InputError, match="at least one form"):
        fit_table(TABLE, forms=[])


def test_runs_that_do_not_compare_are_left_out(fit_table):
    usual = TABLE.assign(
        ramp=0.5, varies_other_knobs=False, role=TABLE.run.map(lambda run: ("search", "confirm")[run % 2])
    )
    misleading = usual[usual.run < 5].assign(val_loss=lambda rows: -rows.dropout)
    changes = {"ramp": 0.0}, {"varies_other_knobs": True}, {"role": "control"}, {"role": "claim"}
    others = [misleading.assign(run=misleading.run + 100 * (1 + i), **change) for i, change in enumerate(changes)]
    report = fit_table(pd.concat([usual, *others]), only=set(TABLE.cell))
    assert report.fitted == fit_table(TABLE).fitted.replace(ramp=0.5)
    assert report.notes[:2] == [
        "Left out 40 runs that vary more than their dropout rates.",
        "Left out 40 runs that have another ramp than the most common, 0.5.",
    ]


@pytest.mark.parametrize("scatter", [0.0, 0.02])
def test_intervals_cover_the_planted_truth(tmp_path, scatter):
    # A fit's intervals miss together, so twelve fits can only expose a gross error. The benchmark counts more.
    shares = planted_coverage(tmp_path, 12, n_runs=24, scatter=scatter)
    assert min(shares.values()) >= 0.8


def test_intervals_narrow_with_less_noise(fit_table):
    noisy, clean = (
        fit_table(planted_table(PLAIN, noise=noise)).summary.coefficients["capacity"] for noise in (0.01, 0.001)
    )
    assert clean.high - clean.low < (noisy.high - noisy.low) / 4 < 0.02


def test_the_next_cell_varies_what_was_hardly_varied(fit_table):
    models = "2x4x64", "2x4x72"
    protocols = [PLANTED_CELLS[0].replace(model=model, stage_steps=steps) for model in models for steps in (100, 400)]
    report = fit_table(planted_table(PLAIN, protocols, noise=0.002, scatter=0.01))
    low, high = load_formula(report.formula).input_ranges["params"]
    assert not low <= report.summary.next_cell.params <= high


def test_the_summary_is_frozen_repeatable_and_shown(fit_table, capsys):
    report = fit_table(TABLE)
    frozen = report.formula.read_bytes()
    assert fit_table(TABLE).formula.read_bytes() == frozen
    assert load_formula(report.formula).summary == report.summary
    assert json.loads(to_json(report))["summary"] == json.loads(frozen)["summary"]
    display.fit(report)
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("chosen", "reference protocol", "95% interval", "teach most next"))
