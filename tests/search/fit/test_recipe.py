from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from dropout_decay import InputError, Protocol, fit, load_formula
from dropout_decay.search.fit.recipe import tells_difficulty
from tests.search.fit.planted_recipe import CELLS, RECIPE, loss_above_best, recipe_table
from tests.support import planted_table, strict_json

TABLE = recipe_table()


@pytest.fixture
def fit_table(tmp_path):
    def fit_on(table, **settings):
        table.to_parquet(tmp_path / "results.parquet")
        return fit(tmp_path / "results.parquet", tmp_path / "formula.json", **settings)

    return fit_on


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    TABLE.to_parquet(path := tmp_path_factory.mktemp("recipe") / "results.parquet")
    return fit(path, path.with_suffix(".json"))


def test_a_planted_recipe_is_found_also_for_a_cell_that_was_not_run(fitted):
    unseen = CELLS[0].replace(model="3x4x96", stage_steps=300, stream_token_caps=[5000, 10_000, 20_000, 40_000])
    for stages in (cell.stages for cell in (*CELLS, unseen)):
        assert loss_above_best(fitted.fitted.schedule(stages, ""), stages) < 0.004
    assert set(fitted.fitted.knobs) == {"lr", "cooldown", "weight_decay"}
    assert load_formula(fitted.formula).formula == fitted.fitted


def test_its_intervals_hold_the_planted_values(fitted):
    covered = [
        of.low <= truth <= of.high
        for cell, found in zip(CELLS, fitted.summary.rates, strict=True)
        for truths, intervals in (
            (RECIPE.rates(cell.stages), found.rates),
            *(([value], found.knobs[name]) for name, value in RECIPE.knob_values(cell.stages).items()),
        )
        for truth, of in zip(truths, intervals, strict=True)
    ]
    assert np.mean(covered) > 0.85
    slope = fitted.summary.coefficients["lr.log-params"]
    assert slope.low < -0.5 < slope.high and slope.estimate == pytest.approx(-0.5, abs=0.05)


def test_where_a_constant_is_best_it_gives_a_constant(fitted, fit_table):
    assert len(set(fitted.fitted.rates(CELLS[1].stages))) == 1
    constant = RECIPE.replace(knobs={})
    assert len(set(fit_table(planted_table(constant, CELLS[1::2], noise=0.002)).fitted.rates(CELLS[1].stages))) == 1


def test_a_fixed_corpus_that_wants_a_schedule_gets_one(fit_table):
    falling = RECIPE.replace(knobs={}, coefficients={"time_left": 0.45, "intercept": 0.1})
    rates = fit_table(planted_table(falling, CELLS[1::2], noise=0.002)).fitted.rates(CELLS[1].stages)
    assert rates == pytest.approx([0.4, 0.25, 0.1], abs=0.02)


def test_a_run_at_chance_level_changes_nothing(fit_table):
    table = recipe_table(n_runs=12, cells=CELLS[:4]).drop(columns="cooldown")
    is_bad = (table.cell == "planted/2") & (table.run == 3)
    spoilt = fit_table(table.assign(val_loss=table.val_loss.mask(is_bad, 6.93)))
    assert spoilt.fitted == fit_table(table[~is_bad]).fitted
    assert any("run 3 on seed 1 (6.930)" in note for note in spoilt.notes)


def sweep():
    """One stage, no dropout, and runs that diverge."""
    rows = [
        {"cell": f"{params}/{tokens}", "run": f"{lr}/{batch}", "seed": 1, "stage": 1, "params": params, "lr": lr}
        | {"unique_tokens": tokens, "sampled_tokens": tokens, "batch_size": batch}
        | {"val_loss": 7 if off > 0.8 else 2.5 + 0.05 * off**2 + 0.03 * np.log10(batch / (tokens / 1e6) ** 0.5) ** 2}
        for params in (10**8, 4 * 10**8)
        for tokens in (4 * 10**9, 64 * 10**9)
        for lr in np.geomspace(2e-4, 2e-2, 7)
        for batch in (16, 64, 256, 1024)
        for off in [np.log10(lr / (2e-3 * (params / 1e8) ** -0.6))]
    ]
    return pd.DataFrame(rows)


def test_a_sweep_with_no_dropout_gives_settings_for_a_model_that_is_not_ours(cli):
    sweep().to_csv("sweep.csv")
    assert "batch_size = " in cli("fit", "sweep.csv", "--out", "law.json")
    sizes = ["--params", "2e8", "--stream-token-caps", "16000000000", "--sampled-tokens", "16e9"]
    printed = strict_json(cli("schedule", "law.json", *sizes, "--json"))
    assert (printed["lr"], printed["batch_size"]) == pytest.approx((2e-3 * 2**-0.6, 126), rel=0.03)
    assert printed["dropout"] is None
    assert "batch_size  12" in cli("schedule", "law.json", *sizes)
    assert "params is 17,367,040, fitted on 100,000,000 to 400,000,000" in cli("schedule", "law.json")
    assert "give one total, or a rising number" in cli("schedule", "law.json", *sizes, "1e9", status=2)


def test_knobs_chooses_what_the_formula_holds(fit_table):
    report = fit_table(sweep(), knobs=["lr"])
    assert list(report.fitted.knobs) == ["lr"]
    assert any("also have the best batch_size" in note for note in report.notes)


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (sweep(), {"knobs": ["weight_decay"]}, "do not vary weight_decay"),
        (sweep(), {"knobs": ["dropout"]}, "do not vary dropout"),
        (sweep(), {"knobs": ["rl"]}, "cannot hold 'rl'"),
        (sweep(), {"forms": [["capacity"]]}, "those of dropout"),
        (sweep().drop(columns=["lr", "batch_size"]), {}, "vary none of"),
        (sweep().assign(lr=lambda of: -of.lr), {}, "lr must be above 0"),
        (sweep().assign(val_loss=np.random.default_rng(0).normal(3, 0.01, 112)), {}, "hardly depends"),
    ],
)
def test_mistakes_are_named(fit_table, table, settings, message):
    with pytest.raises(InputError, match=message):
        fit_table(table, **settings)


def test_a_formula_knows_whether_it_has_seen_a_fixed_corpus(fitted):
    fixed = Protocol(stream_token_caps=[100_000] * 2).stages
    load_formula(fitted.formula).check_fits(fixed)
    for name in ("default", "published"):
        load_formula(name).check_fits(Protocol().stages)
        with pytest.raises(InputError, match='Use "tuned"'):
            load_formula(name).check_fits(fixed)


def test_the_shipped_recipe_is_what_its_recorded_runs_give_and_can_be_extended(tmp_path):
    shipped, again = load_formula("tuned"), fit("tuned", tmp_path / "again.json")
    for stages in (cell.stages for cell in shipped.cells):
        assert again.fitted.rates(stages) == pytest.approx(shipped.formula.rates(stages), abs=0.01)
        assert again.fitted.schedule(stages, "").lr == pytest.approx(shipped.formula.schedule(stages, "").lr, rel=0.05)
    assert load_formula(again.formula).corpora == shipped.corpora
    larger = recipe_table(cells=[CELLS[0].replace(model="8x8x256")]).assign(warmup=0.03)
    larger.to_parquet(tmp_path / "larger.parquet")
    extended = fit(["tuned", tmp_path / "larger.parquet"], tmp_path / "extended.json")
    assert (extended.n_cells, set(extended.fitted.knobs)) == (len(shipped.cells) + 1, set(shipped.formula.knobs))


def test_the_shipped_recipe_is_constant_on_a_fixed_corpus():
    (frozen := load_formula("tuned")).check_fits(stages := CELLS[1].stages)
    schedule = frozen.formula.schedule(stages, "")
    assert len(set(schedule.dropout)) == len(set(schedule.weight_decay)) == 1


def test_the_shipped_recipe_decays_hard_text_more_within_bounds_and_takes_unknown_text_as_usual():
    def decay(difficulty):
        stages = [replace(stage, difficulty=difficulty) for stage in CELLS[0].stages]
        return load_formula("tuned").formula.schedule(stages, "").weight_decay[0]

    assert decay(0.1) == decay(1.8) < decay(None) == decay(2.5) < decay(3.2) == decay(8)


@pytest.mark.parametrize(
    ("difficulties", "is_told"), [([2, 3, None], False), ([2, 2.01, 3], False), ([2, 2.5, 3], True)]
)
def test_difficulty_is_fitted_only_from_three_corpora_that_differ_in_it(difficulties, is_told):
    assert tells_difficulty([[replace(CELLS[0].stages[0], difficulty=of)] for of in difficulties]) == is_told
