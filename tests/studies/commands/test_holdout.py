import shlex
from pathlib import Path

import pandas as pd
import pytest
from scipy import stats

from dropout_decay import fit, holdout, load_formula
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.rows import CommandRow
from dropout_decay.studies.claims.controls import CONTROLS
from dropout_decay.studies.report.findings import read_findings
from dropout_decay.studies.report.sections import plan_sections
from tests.support import strict_json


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
    grid = table.query("role == 'selection' and schedule.str.match('static_[0-9]')")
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
    assert ["1x2x16/200/20: outside the range" in note for note in report.notes if "outside" in note] == [True, True]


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


def test_one_command_gives_a_table_and_a_figure_for_two_formulas_on_two_corpora_and_sizes(cli, tiny, workspace):
    corpora = [workspace / name for name in ("second.txt", "third.txt")]
    flags = ["--models", "1x2x16", "1x2x24", "--stage-steps", "2", "--seeds", "5", "6", "--output-dir", "out", "--json"]
    report = strict_json(cli("holdout", "default", "published", "--study", tiny, "--corpus", *corpora, *flags))
    assert [(of["candidate"], of["control"]) for of in report["comparisons"][:7]] == [
        *(("default", name) for name in (*CONTROLS, "published")),
        *(("published", name) for name in CONTROLS),
    ]
    table = pd.DataFrame(report["comparisons"]).groupby(["candidate", "control"]).gain.mean()
    assert {(of["candidate"], of["control"]): of["gain"] for of in report["pooled"]} == pytest.approx(dict(table))
    summary = next(of for of in plan_sections(read_findings(Path("out"))) if of.title == "Summary")
    (table,), (figure,) = summary.tables, summary.figures
    cells = [[corpus, model] for corpus in ("second", "third") for model in ("1x2x16", "1x2x24")] + [["pooled", ""]]
    assert [row[:3] for row in table.rows] == [[name, *cell] for name in ("default", "published") for cell in cells]
    assert [(trace["name"], len(trace["x"])) for trace in figure.data] == [("default", 5), ("published", 5)]


def test_the_page_gives_commands_that_reproduce_each_attempt_elsewhere(cli, calibration, tiny, tmp_path, monkeypatch):
    frozen, flags = load_formula(calibration.formula), ["--study", tiny, "--stage-steps", 2, "--output-dir", "out"]
    first = []
    for floor in (0.3, 0.4):
        frozen.replace(formula=frozen.formula.replace(floor=floor)).save(tmp_path / "mine.json")
        first.append(strict_json(cli("holdout", "mine.json", "fixed:0.2,0.1,0", *flags, "--json")))
    assert [of["claim_seeds"] for of in first] == [[11, 12, 13], [2002, 2003, 2004]]
    for number, (row, expected) in enumerate(zip(Ledger(Path("out")).all(CommandRow), first, strict=True)):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache{number}"))
        again = strict_json(cli(*shlex.split(row.command)[1:], "--output-dir", f"again{number}", "--json"))
        assert [of["gain"] for of in again["comparisons"]] == [of["gain"] for of in expected["comparisons"]]


def test_cells_that_would_have_one_name_are_named_by_what_differs(hold_out, workspace):
    names = [hold_out(workspace / "third.txt", stage_steps=2, lr=lr).cells[0].cell for lr in (0.01, 0.003)]
    assert names == ["third/1x2x32/200/2", "third/1x2x32/200/2/lr=0.003"]
