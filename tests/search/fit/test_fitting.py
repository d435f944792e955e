import numpy as np
import pandas as pd
import pytest

from dropout_decay import InputError, fit, load_formula, schedule
from dropout_decay.schedules.formula.terms import PUBLISHED
from tests.support import PLANTED_CELLS, any_rates, planted_table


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
        (TABLE.assign(sampled_tokens=TABLE.sampled_tokens // TABLE.stage), "must rise from stage to stage"),
        (TABLE.assign(role=" CLAIM"), "a holdout's runs do not count"),
        (TABLE[TABLE.run < 3], "Run more trials"),
        (TABLE.assign(cell="all"), "Give each protocol its own cell name"),
        (pd.concat([TABLE, TABLE[:1].assign(val_loss=1.0)]), "differing rows for run 0, seed 1, stage 1"),
    ],
    ids=range(12),
)
def test_data_that_cannot_identify_the_formula_is_refused(fit_table, tmp_path, table, message):
    with pytest.raises(InputError, match=message):
        fit_table(table)
    assert not (tmp_path / "formula.json").exists()


@pytest.mark.parametrize(("draw_rates", "loss"), [(any_rates, 6.93), (late_changes, 6.93), (steady_decays, 0.4)])
@pytest.mark.parametrize("seed", range(2))
def test_one_bad_run_is_named_and_does_not_move_the_fit(fit_table, draw_rates, loss, seed):
    cells = [PLANTED_CELLS[index] for index in (0, 2, 4)]
    table = planted_table(PLANTED, cells, n_runs=9, noise=0.003, seed=seed, scatter=0.02, draw_rates=draw_rates)
    cell, run = np.random.default_rng(seed).integers([3, 9])
    is_bad = (table.cell == f"planted/{cell}") & (table.run == run)
    spoilt, without = fit_table(table.assign(val_loss=table.val_loss.mask(is_bad, loss))), fit_table(table[~is_bad])
    assert spoilt.fitted == without.fitted
    assert any(f"planted/{cell}: discounted run {run} on seed 1 ({loss:.3f})," in note for note in spoilt.notes)
    assert not any("discounted" in note for note in without.notes)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"hidden_size": 8}', "is not a frozen formula"),
        ("formula.json", '{"content_hash": "", "format_version": 99}', "format version 99"),
        ("holdout.json", "", "belongs to the jobs"),
    ],
)
def test_a_file_that_is_not_our_formula_is_left_alone(tmp_path, name, content, message):
    TABLE.to_parquet(tmp_path / "results.parquet")
    (tmp_path / "runs.db").touch()
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        fit(tmp_path / "results.parquet", tmp_path / name)
    assert (tmp_path / name).read_text() == content


def test_use_outside_the_fitted_range_is_noted(fit_table):
    path = fit_table(TABLE).formula
    assert load_formula(path).input_ranges["params"] == (229_376, 1_048_576)
    assert schedule(path, "quick", stream_token_caps=PLANTED_CELLS[0].stream_token_caps).notes == []
    assert "params is 17,367,040, fitted on 229,376 to 1,048,576" in schedule(path).notes[0]


# A small GRU's rates and final losses, by its size and tokens per stage. Its first stage matters most.
UNLIKE_THE_GPT = {
    (9872, 5120): """
        0.45 0.41 0.33 3.321, 0.45 0.41 0.55 3.400, 0.45 0.50 0.45 3.299, 0.55 0.30 0.40 3.254, 0.70 0.35 0.40 2.996,
        0.70 0.40 0.40 3.032, 0.50 0.40 0.45 3.357, 0.70 0.50 0.40 3.083, 0.70 0.35 0.00 2.935, 0.70 0.40 0.20 2.989
    """,
    (9872, 10240): """
        0.53 0.48 0.40 2.990, 0.70 0.44 0.17 2.776, 0.70 0.55 0.00 2.720, 0.70 0.44 0.10 2.753, 0.70 0.70 0.00 2.833,
        0.70 0.45 0.00 2.735, 0.70 0.50 0.00 2.757, 0.70 0.60 0.05 2.767, 0.53 0.48 0.05 2.877, 0.70 0.45 0.10 2.747
    """,
    (26528, 5120): """
        0.52 0.47 0.39 3.125, 0.68 0.47 0.13 3.227, 0.52 0.30 0.00 3.079, 0.68 0.47 0.20 3.216, 0.70 0.70 0.70 3.329,
        0.52 0.30 0.20 3.101, 0.52 0.30 0.25 3.127, 0.52 0.47 0.15 3.081, 0.00 0.45 0.20 3.515, 0.30 0.45 0.15 3.368
    """,
}


def test_a_model_that_is_unlike_the_gpt_is_not_taken_for_noise(tmp_path):
    rows = [
        {"cell": f"gru/{params}/{tokens}", "run": run, "seed": 1, "stage": stage, "params": params}
        | {"unique_tokens": 75 * 2**stage, "sampled_tokens": stage * tokens, "dropout": rate, "val_loss": loss}
        for (params, tokens), runs in UNLIKE_THE_GPT.items()
        for run, (*rates, loss) in enumerate(map(str.split, runs.split(",")))
        for stage, rate in enumerate(rates, 1)
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "gru.csv")
    assert fit(tmp_path / "gru.csv", tmp_path / "gru.json").explained_variance > 0.4
