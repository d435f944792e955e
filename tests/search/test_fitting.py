import numpy as np
import pandas as pd
import pytest

from dropout_decay import InputError, fit, load_formula, schedule
from dropout_decay.schedules.formula import PUBLISHED
from tests.support import PLANTED_CELLS, planted_table


def formula(capacity, repetition, intercept):
    return PUBLISHED.replace(coefficients={"capacity": capacity, "repetition": repetition, "intercept": intercept})


PLANTED = formula(0.22, 0.17, -0.3)


@pytest.fixture
def fit_table(tmp_path):
    def fit_on(table):
        table.to_parquet(tmp_path / "results.parquet")
        return fit(tmp_path / "results.parquet", tmp_path / "formula.json")

    return fit_on


@pytest.mark.parametrize("planted", [PLANTED, formula(0.08, 0.35, -0.15), formula(0.3, 0.3, -0.6)], ids=str)
@pytest.mark.parametrize(("n_runs", "noise", "tolerance"), [(40, 0.0, 0.002), (40, 0.003, 0.015), (12, 0.001, 0.03)])
def test_planted_coefficients_are_recovered(fit_table, planted, n_runs, noise, tolerance):
    fitted = fit_table(planted_table(planted, n_runs=n_runs, noise=noise)).fitted
    assert fitted.coefficients == pytest.approx(planted.coefficients, abs=tolerance)


def test_row_order_repeats_and_failed_runs_change_nothing(fit_table):
    table = planted_table(PLANTED, noise=0.003)
    first = table[(table.run == 0) & (table.cell == "planted/0")]
    diverged, unfinished = first.assign(run=900, val_loss=np.inf), first.assign(run=901)[:-1]
    messy = fit_table(pd.concat([table, first, diverged, unfinished]).sample(frac=1, random_state=0))
    assert messy.fitted == fit_table(table).fitted
    assert "planted/0: left out 2 of 42 runs as diverged or unfinished." in messy.notes


def test_a_seeds_own_level_is_not_mistaken_for_an_effect(fit_table):
    table = planted_table(PLANTED, n_runs=60)
    is_heavy = table.groupby(["cell", "run"]).dropout.transform("mean") > 0.35
    shifted = table.assign(seed=1 + is_heavy, val_loss=table.val_loss - 0.5 * is_heavy)
    assert fit_table(shifted).fitted.coefficients == pytest.approx(PLANTED.coefficients, abs=0.003)


def steady_decays(rng, start):
    return 0.7 * np.cumprod(rng.random(len(start)))


def late_changes(rng, start):
    return (start + 0.1 * rng.normal(size=len(start)) * (np.arange(len(start)) >= rng.integers(2, 5))).clip(0, 0.9)


@pytest.mark.parametrize("draw_rates", [steady_decays, late_changes])
@pytest.mark.parametrize("seed", range(3))
def test_a_few_lopsided_runs_still_improve_on_the_published_formula(fit_table, draw_rates, seed):
    cells = [PLANTED_CELLS[index] for index in (0, 2, 4)]
    table = planted_table(PLANTED, cells, n_runs=10, noise=0.002, seed=seed, scatter=0.01, draw_rates=draw_rates)
    stages = [stage for cell in cells for stage in cell.stages]
    fitted, published = (
        np.subtract(of.rates(stages), PLANTED.rates(stages)) for of in (fit_table(table).fitted, PUBLISHED)
    )
    assert np.linalg.norm(fitted) < np.linalg.norm(published)


def in_cells(keep):
    return planted_table(PLANTED, [cell for cell in PLANTED_CELLS if keep(cell)])


TABLE = planted_table(PLANTED)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (planted_table(PLANTED, PLANTED_CELLS[:1]), r"Vary model size \(model\) and steps per stage"),
        (in_cells(lambda cell: cell.stage_steps == 100), "Vary steps per stage"),
        (in_cells(lambda cell: cell.model == "2x4x64"), r"Vary model size \(model\) between"),
        (TABLE.assign(sampled_tokens=TABLE.params * TABLE.stage), "rise in proportion"),
        (TABLE.assign(dropout=TABLE.run / 100), "Vary the rate between stages"),
        (TABLE.assign(val_loss=4.0), "hardly depends on the rates"),
        (TABLE.assign(val_loss=np.random.default_rng(0).normal(4, 0.01, len(TABLE))), "hardly depends on the rates"),
        (TABLE[TABLE.run < 3], "Run more trials"),
        (TABLE.assign(cell="all"), "Give each protocol its own cell name"),
        (pd.concat([TABLE, TABLE[:1].assign(val_loss=1.0)]), "differing rows for run 0, seed 1, stage 1"),
    ],
    ids=range(10),
)
def test_data_that_cannot_identify_the_formula_is_refused(fit_table, tmp_path, table, message):
    with pytest.raises(InputError, match=message):
        fit_table(table)
    assert not (tmp_path / "formula.json").exists()


def test_use_outside_the_fitted_range_is_noted(fit_table):
    path = fit_table(TABLE).formula
    assert load_formula(path).input_ranges["params"] == (229_376, 1_048_576)
    assert schedule(path, "quick", stream_token_caps=PLANTED_CELLS[0].stream_token_caps).notes == []
    assert "params is 17,367,040, fitted on 229,376 to 1,048,576" in schedule(path).notes[0]
