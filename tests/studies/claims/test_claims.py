"""Holdouts of made-up losses, whose right verdicts are known."""

import json
import math
import random
from functools import partial
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import dropout_decay as dd
from dropout_decay.model.run import Losses
from dropout_decay.schedules.formula.terms import PUBLISHED
from dropout_decay.studies.claims.comparison import Contest, compare
from dropout_decay.studies.claims.controls import control_rates, rate_between, rates_beyond
from dropout_decay.studies.claims.seeds import ClaimSeeds
from dropout_decay.studies.claims.summary import hardest
from tests.support import planted_table

BEST = (0.8, 0.4, 0.0)


def train(schedule, seed, best, weights, noise):
    rng = random.Random(str([schedule.definition(), seed]))
    final = 4 + seed % 7 / 10 + sum(w * (a - b) ** 2 for w, a, b in zip(weights, schedule.dropout, best, strict=True))
    return {"val": [5, 5, final + rng.gauss(0, noise)], "claim": final + rng.gauss(0, noise)}


def cell(best=BEST, weights=(0.3, 0.3, 3), noise=0.001, corpus="mine", params=100_000, stage_tokens=50_000):
    function = partial(train, best=best, weights=weights, noise=noise)
    sizes = {"params": params, "unique_tokens": [2000, 8000, 32_000], "stage_tokens": stage_tokens}
    return dd.OwnCell(function, model=f"net{params}", corpus=corpus, version=str([best, weights, noise]), **sizes)


@pytest.fixture
def hold_out(tmp_path):
    def call(candidate, cells=None, folder="out", **settings):
        return dd.holdout(candidate, cells=cells or [cell()], output_dir=tmp_path / folder, **settings)

    return call


def test_each_control_has_its_own_best_rate_and_the_hardest_gives_the_headline(hold_out):
    report = hold_out([0.6, 0.3, 0.0])
    # The static rate is held down by the last stage, where the others are not.
    assert [of.control_dropout[0] for of in report.comparisons] == pytest.approx([0.1, 0.6, 0.8], abs=0.061)
    assert [of.verdict for of in report.comparisons] == ["better", "better", "worse"]
    assert (report.cells[0].verdict, report.cells[0].hardest_control) == ("worse", "linear_decay")
    assert "lost to its hardest control, the best linear decay: −0.01" in dd.load_results(report.output_dir).verdict


def test_a_control_at_the_highest_rate_is_noted(hold_out):
    report = hold_out([0.5], [cell(best=(1, 1, 1), weights=(1, 1, 1))], dropout_rates=[0.8])
    assert sum("is at an end of the range" in note for note in dd.load_results(report.output_dir).notes) == 3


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


@pytest.mark.parametrize(
    ("losses", "between"),
    [
        ({rate: 8 * (rate - 0.13) ** 2 for rate in (0, 0.1, 0.3)}, [0.13]),
        ({rate: (rate - 0.13) ** 2 for rate in (0, 0.1, 0.3)}, []),
        ({0: 1, 0.1: 0, 0.3: math.inf}, []),
        ({0: 0, 0.1: 0, 0.3: 0}, []),
        ({0.1: 0, 0.3: 1}, []),
    ],
)
def test_a_bracket_is_narrowed_only_where_that_pays(losses, between):
    assert rate_between(0.1, losses) == between


@pytest.mark.parametrize("rate", [0, 0.04, 0.13, 0.19, 0.42])
def test_bracketing_finds_the_best_static_rate_in_a_few_runs(hold_out, rate):
    (held_out,) = hold_out([0.5, 0.3, 0], [cell(best=[rate] * 3, weights=[2] * 3, noise=0)]).cells
    assert 6 * (held_out.schedules["best_static"]["dropout"][0] - rate) ** 2 <= 0.0025
    assert len(held_out.static_losses) <= (4 if 0.1 < rate < 0.2 else 8)


def test_the_shapes_of_the_controls():
    found = [control_rates(name, 0.2, 5) for name in ("best_static", "static_off_last", "linear_decay")]
    assert np.allclose(found, [[0.2] * 5, [0.2] * 4 + [0], [0.4, 0.3, 0.2, 0.1, 0]])


def test_claims_accumulate_and_a_changed_candidate_gets_new_seeds(hold_out, tmp_path):
    first, second, again = (hold_out(rates) for rates in ([0.8, 0.4, 0], [0.7, 0.4, 0], [0.8, 0.4, 0]))
    assert (repr(again.comparisons), again.stages_trained) == (repr(first.comparisons), 0)
    assert not {*first.claim_seeds, *first.selection_seeds} & set(second.claim_seeds)
    assert [report.comparisons[0].attempt for report in (first, second)] == [1, 2]
    other = hold_out([0.7, 0.4, 0], [cell(corpus="other")])
    assert (other.claim_seeds, other.comparisons[0].attempt) == (first.claim_seeds, 1)
    gains = [of.gain for report in (first, second, other) for of in report.comparisons]
    assert [of["gain"] for of in json.loads((tmp_path / "out/holdout.json").read_text())["comparisons"]] == gains
    results, page = dd.load_results(tmp_path / "out"), (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert sorted(results.comparisons.gain) == sorted(gains)
    assert "of 2 cells" in results.verdict and "This is attempt 2" in results.verdict
    assert "had seen 1 earlier attempt" in page and "knowing the earlier results" in page
    parts = second.comparisons[0], other.comparisons[0]
    assert results.pooled[["gain", "low"]].iloc[0].tolist() == pytest.approx(
        [fmean(of.gain for of in parts), fmean(of.low for of in parts)]
    )


def test_cells_on_the_same_seeds_are_pooled_seed_by_seed(hold_out):
    report = hold_out(BEST, [cell(), cell(best=(0.6, 0.3, 0.1), corpus="other")])
    runs = dd.load_results(report.output_dir).runs.dropna(subset="claim_loss")
    means = runs.pivot_table(index="seed", columns="schedule", values="claim_loss")
    interval = stats.ttest_1samp(means["best_static"] - means["0.8,0.4,0"], 0).confidence_interval()
    assert (report.pooled[0].low, report.pooled[0].high) == pytest.approx(interval)


def test_five_rounds_of_refitting_never_share_a_seed_though_each_has_its_own_folder(hold_out, tmp_path):
    seeds = []
    for attempt in range(1, 6):
        planted_table(PUBLISHED, n_runs=8, noise=0.003, seed=attempt).to_parquet(tmp_path / "results.parquet")
        formula = dd.fit(tmp_path / "results.parquet", tmp_path / f"{attempt}.json", forms=[["capacity"]]).formula
        report = hold_out(formula, folder=str(attempt), dropout_rates=[0.1])
        assert report.comparisons[0].attempt == attempt
        seeds += report.claim_seeds
    assert len(set(seeds)) == 25


def test_a_refit_carries_the_folders_looks_and_no_formula_is_lost(hold_out, tmp_path, monkeypatch):
    cells = [cell(params=params, stage_tokens=tokens) for params in (50_000, 200_000) for tokens in (20_000, 80_000)]
    calibrate = partial(dd.calibrate, cells=cells, trials=8, output_dir=tmp_path / "out")
    first = calibrate(holdout_cells=[cell(corpus="new")])
    assert any("is at an end of its range" in note for note in first.notes)
    refit = dd.fit(first.output_dir, first.formula, forms=[["time_left"]])
    assert "an earlier formula" in dd.load_results(first.output_dir).verdict
    assert "--terms time_left" in dd.report(first.output_dir).report.read_text(encoding="utf-8")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    second = hold_out(refit.formula, [cell(corpus="new")], "elsewhere")
    assert (second.comparisons[0].attempt, set(second.claim_seeds) & set(first.cells[0].claim_seeds)) == (2, set())
    assert any("is at an end of its range" in note for note in second.notes)

    calibrate()
    kept = {dd.load_formula(path).formula.key for path in first.output_dir.glob("formula*.json")}
    assert kept == {first.fit.fitted.key, refit.fitted.key}
    assert list(dd.load_results(first.output_dir).comparisons.gain) == [of.gain for of in first.comparisons]
    assert len(json.loads((first.output_dir / "holdout.json").read_text())["comparisons"]) == 3


def test_a_winner_a_named_schedule_and_rates_meet_head_to_head(hold_out, tmp_path):
    searched = dd.run_search(cells=[cell()], trials=8, output_dir=tmp_path / "searched")
    study = dd.Study(run={"schedules": {"named": [0.8, 0.4, 0.1]}})
    report = hold_out([tmp_path / "searched", "named", "flat:0.3", BEST], study=study, seeds=[1, 501, 7])
    assert [(of.candidate, of.dropout) for of in report.cells] == [
        ("searched", searched.studies[0].schedule["dropout"]),
        ("named", (0.8, 0.4, 0.1)),
        ("flat", (0.3,) * 3),
        ("0.8,0.4,0", BEST),
    ]
    rivals = [of for of in report.comparisons if of.is_head_to_head]
    assert [(of.candidate, of.control, of.control_loss) for of in rivals] == [
        ("searched", of.candidate, of.loss) for of in report.cells[1:]
    ]
    assert report.claim_seeds == [2003, 2004, 7]
    assert report.cells[0].novelty.description.startswith("not a holdout")


@pytest.mark.parametrize(
    ("candidate", "settings", "message"),
    [
        ([0.1, 0.2], {}, "a value for each of 3 stages"),
        ([], {}, "is not a formula"),
        (["default", "default"], {}, "the same candidate"),
        ("best_static:0.1", {}, "Rename it"),
        ("absent", {}, "Cannot read the formula"),
        ("default", {"seeds": ["auto", 1]}, "not both"),
        ("default", {"seeds": ["many"]}, "seeds"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(hold_out, tmp_path, candidate, settings, message):
    with pytest.raises(dd.InputError, match=message):
        hold_out(candidate, **settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("noise", "n_seeds", "verdict"), [(0.0005, 4, "worse"), (0.2, 10, "too few seeds")])
def test_auto_stops_once_the_verdict_is_clear_or_the_budget_is_spent(hold_out, noise, n_seeds, verdict):
    (found,) = hold_out([0.6, 0.3, 0], [cell(noise=noise)], seeds="auto", max_seeds=10).cells
    assert (len(found.claim_seeds), found.verdict) == (n_seeds, verdict)


@pytest.mark.parametrize(("looks", "handicaps"), [([5], [0, 0, 0]), ([4, 8, 16], [0]), ([4, 8, 16], [0, 0.05, 1])])
def test_a_candidate_with_no_advantage_is_called_better_at_most_once_in_twenty(looks, handicaps):
    rng, mine, verdicts = np.random.default_rng(0), cell(), []
    runner = SimpleNamespace(expect=lambda *_: None, register=lambda _: "cell")
    candidate, *controls = (dd.Schedule.static(0.1 * number, 3) for number in range(1 + len(handicaps)))
    seeds = ClaimSeeds([], list(range(looks[-1])), looks, 0.01, {("key", mine.key): 1}, [], [])
    for _ in range(400):
        program, trained = compare(runner, mine, [Contest("key", candidate, controls)], seeds), None
        with pytest.raises(StopIteration) as ended:
            while True:
                (request,) = program.send(trained)
                draws = rng.normal([[0], *([of] for of in handicaps)], 0.005, (1 + len(controls), len(request.seeds)))
                trained = [[[Losses((), (), loss, ()) for loss in row] for row in draws.tolist()]]
        (claim,) = ended.value.value
        first = claim.comparisons[0]
        verdicts.append((hardest(claim.comparisons).verdict == "better", first.low < 0 < first.high))
    called_better, covered = np.mean(verdicts, axis=0)
    assert called_better <= 0.05
    assert covered >= 0.95 - 2 * math.sqrt(0.05 * 0.95 / 400)
