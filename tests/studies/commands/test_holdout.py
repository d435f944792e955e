import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dropout_decay import fit, holdout
from dropout_decay.studies.claims.statistics import paired_gain
from dropout_decay.studies.commands.holdout import controls, rates_beyond


@pytest.fixture
def hold_out(calibration, tiny, tmp_path):
    def call(corpus, formula=calibration.formula, **settings):
        brief = {"dropout_rates": [0, 0.9], "seeds": [5, 6], "output_dir": tmp_path / "out"}
        return holdout(formula, tiny, corpus=corpus, **brief | settings)

    return call


def test_the_claim_rests_on_other_seeds_and_other_tokens_than_any_choice(calibration):
    table = pd.read_parquet(calibration.output_dir / "results.parquet").query("stage == 3")
    seeds = table.groupby("role").seed.agg(set)
    assert seeds["claim"] == {11, 12, 13}
    assert not seeds["claim"] & (seeds["search"] | seeds["selection"])
    grid = table.query("role == 'selection'")
    assert calibration.comparisons[0].control_dropout == (grid.dropout[grid.val_loss.idxmin()],) * 3

    claims = table.query("role == 'claim'").pivot(index="seed", columns="schedule", values="claim_loss")
    assert [of.control for of in calibration.comparisons] == ["best_static", "static_off_last", "linear_decay"]
    for of in calibration.comparisons:
        gains = claims[of.control] - claims["formula"]
        assert (of.gain, of.wins, of.seeds) == (pytest.approx(gains.mean()), (gains > 0).sum(), 3)
        assert (of.low, of.high) == pytest.approx(stats.ttest_1samp(gains, 0).confidence_interval())


def test_several_corpora_and_models_each_say_what_is_new(hold_out, workspace):
    report = hold_out([workspace / "first.txt", workspace / "third.txt"], models=["1x2x32", "1x2x16"])
    assert len(report.comparisons) == 12
    assert [(of.novelty.corpus_is_new, of.novelty.model_is_new, of.novelty.is_holdout) for of in report.cells] == [
        (False, False, False),
        (False, True, False),
        (True, False, True),
        (True, True, True),
    ]
    assert report.cells[0].novelty.description.startswith("not a holdout, but a calibration cell")
    assert ["1x2x16: outside the range" in note for note in report.notes] == [True, True]


def test_shared_documents_are_found_under_any_name_and_format(hold_out, workspace, tmp_path):
    seen, unseen = ((workspace / name).read_text().split("\n\n") for name in ("first.txt", "third.txt"))
    pd.DataFrame({"text": unseen[:150] + seen[:150]}).to_parquet(tmp_path / "fresh.parquet")
    report = hold_out(tmp_path / "fresh.parquet", stage_steps=2)
    assert "not a holdout: the corpus shares documents" in report.cells[0].novelty.description
    assert not any(of.is_holdout for of in report.comparisons)


def test_a_formula_without_a_record_of_its_text_is_not_called_held_out(hold_out, calibration, workspace, tmp_path):
    from_table = fit(calibration.output_dir / "results.csv", tmp_path / "table.json").formula
    renamed = tmp_path / "renamed.txt"
    renamed.write_text((workspace / "first.txt").read_text())
    for formula, corpus, is_new in [
        ("published", workspace / "third.txt", None),
        (from_table, workspace / "third.txt", None),
        (from_table, renamed, False),
    ]:
        novelty = hold_out(corpus, formula, stage_steps=2).cells[0].novelty
        assert (novelty.corpus_is_new, novelty.is_holdout) == (is_new, False)


def test_a_seed_that_the_formula_was_fitted_on_is_replaced(hold_out, workspace):
    report = hold_out(workspace / "third.txt", seeds=[1, 2, 2001], stage_steps=2)
    assert report.claim_seeds == [2003, 2, 2001]
    assert report.selection_seeds == [2002]
    assert "fitted on seed 1" in report.notes[0]


def test_a_grid_whose_best_rate_is_at_its_edge_is_extended(hold_out, workspace):
    grid = hold_out(workspace / "third.txt", dropout_rates=[0.8, 0.85]).cells[0].static_losses
    rates = list(map(float, grid))
    best = float(min(grid, key=grid.get))
    assert best < 0.8
    assert best == 0 or min(rates) < best < max(rates)


@pytest.mark.parametrize(
    ("best", "tried", "beyond"),
    [
        (0.1, [0.1], [0.05, 0.16]),
        (0.2, [0.1, 0.2, 0.3], []),
        (0.02, [0.02, 0.1], [0]),
        (0, [0, 1], []),
        (0.9, [0, 0.9], []),
    ],
)
def test_rates_beyond_an_edge(best, tried, beyond):
    assert rates_beyond(best, tried) == beyond


def test_the_controls():
    expected = [[0.2] * 5, [0.2] * 4 + [0], [0.4, 0.3, 0.2, 0.1, 0]]
    assert np.allclose([control.dropout for control in controls(0.2, 5)], expected)


def test_intervals_cover_the_truth_and_seldom_name_a_false_winner():
    rng = np.random.default_rng(0)
    levels = rng.normal(4, 0.05, (4000, 1, 5))
    results = [paired_gain(*pair) for pair in (levels + rng.normal(0, 0.005, (4000, 2, 5))).tolist()]
    assert np.mean([of.low < 0 < of.high for of in results]) == pytest.approx(0.95, abs=0.012)
    assert np.mean([of.verdict == "better" for of in results]) < 0.035


@pytest.mark.parametrize(
    ("control", "candidate", "verdict"),
    [
        ([5.0, 6.0, 7.0], [4.9, 5.89, 6.91], "better"),
        ([4.9, 5.89, 6.91], [5.0, 6.0, 7.0], "worse"),
        ([5.0, 6.0, 7.0], [4.999, 5.5, 6.999], "no evidence of a gain"),
        ([5.0, 6.0], [5.0, 6.0], "no evidence of a gain"),
        ([5.0], [4.0], "no evidence of a gain"),
        ([np.inf, 5.0], [4.0, 4.0], "a run diverged"),
    ],
)
def test_verdicts(control, candidate, verdict):
    assert paired_gain(control, candidate).verdict == verdict
