import json
import math
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from dropout_decay import InputError, holdout, load_formula, load_results, load_study, run, run_search
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.rows import ClaimRow, LabelRow
from dropout_decay.search.trials.search import Search
from dropout_decay.studies.commands.report import write_report
from dropout_decay.studies.report.findings import read_findings
from dropout_decay.studies.report.sections import plan_sections
from dropout_decay.studies.report.verdict import reach_verdict
from tests.studies.report.planted import BEST, plant, random_trials, statics
from tests.support import TINY_STUDY


def words(folder):
    findings = read_findings(folder)
    verdict = reach_verdict(findings)
    write_report(folder)
    lines = [line for paragraph in verdict.paragraphs for line in (paragraph.text, *paragraph.points)]
    return "\n".join([verdict.headline, *findings.unfinished, *lines, *findings.notes])


def figures(folder):
    """The first of each sort."""
    drawn = [figure for section in plan_sections(read_findings(folder)) for figure in section.figures]
    return {figure.name.rpartition("_")[2]: figure for figure in reversed(drawn)}


def line(figure, name):
    return next(trace for trace in figure.data if trace.get("name") == name)


def test_a_calibration_is_reported_as_it_was_returned(calibration, calibrated):
    findings = read_findings(calibrated)
    assert (findings.unfinished, set(findings.notes)) == ([], {*calibration.notes, *calibration.fit.notes})
    assert [(of.leaders[0].number, of.leaders[0].loss, len(of.trials)) for of in findings.searches] == [
        (of.winner, of.winner_loss, of.trials) for of in calibration.studies
    ]
    assert findings.tested[0].formula == calibration.fit.fitted
    drawn = figures(calibrated)
    assert set(drawn) == {"gains", "fit", "rates", "static", "validation", "training", "difference", "progress"}
    marks = sorted((y, x) for trace in drawn["gains"].data[1:] for x, y in zip(trace["x"], trace["y"], strict=True))
    assert [x for _, x in marks] == pytest.approx([of.gain for of in calibration.comparisons], abs=1e-6)
    assert line(drawn["rates"], "formula")["y"] == pytest.approx(calibration.cells[0].dropout, abs=1e-6)
    assert line(drawn["static"], "formula")["y"] == pytest.approx([-calibration.comparisons[0].gain], abs=1e-6)
    crosses = [trace["y"][0] for trace in drawn["difference"].data if trace["mode"] == "markers"]
    assert crosses[0] == pytest.approx(-calibration.comparisons[0].gain, abs=1e-6)
    assert sorted(drawn["fit"].data[1]["x"]) == sorted(
        rate for of in calibration.studies for rate in of.schedule["dropout"]
    )


@pytest.mark.parametrize(
    ("numbers", "verdict", "corpus_is_new", "headline"),
    [
        ((0.03, 0.01, 0.05), "better", True, "On held-out text, the formula beat its hardest control, the best static"),
        ((0.03, 0.01, 0.05), "better", False, "On text that was not held out, the formula beat"),
        ((0.03, 0.01, 0.05), "better", None, "On text not verified as held out, the formula beat"),
        ((0.02, -0.0002, 0.04), "too few seeds", True, "rate: +0.020 nats (95% interval −0.00020 to 0.040)"),
        ((0.02, None, None), "too few seeds", True, "rate: +0.020 nats (one seed: no interval)"),
        ((0.002, -0.001, 0.005), "no effect", True, "had no effect beyond its hardest control"),
        ((-0.03, -0.05, -0.01), "worse", True, "lost to its hardest control, the best static rate: −0.030 nats"),
        ((None, None, None), "a run diverged", True, "A run diverged, so the formula cannot be compared"),
    ],
)
def test_the_headline_says_no_more_than_the_holdout_showed(calibrated, numbers, verdict, corpus_is_new, headline):
    (claim,) = (ledger := Ledger(calibrated)).all(ClaimRow)
    values = {name: math.nan if of is None else of for name, of in zip(("gain", "low", "high"), numbers, strict=True)}
    first = replace(claim.comparisons[0], **values, verdict=verdict, is_holdout=bool(corpus_is_new))
    novelty = replace(claim.novelty, corpus_is_new=corpus_is_new)
    beaten = [replace(of, gain=0.1, verdict="better") for of in claim.comparisons[1:]]
    ledger.add(replace(claim, comparisons=[first, *beaten], novelty=novelty), overwrite=True)
    found = words(calibrated).splitlines()[0]
    assert headline in found
    assert ("too few seeds" in found) == (verdict == "too few seeds")


@pytest.mark.parametrize("content", ["", '{"format_version": 1', "[]", '{"format_version": 1, "comparisons": 3}'])
def test_a_damaged_formula_is_named_and_left_out(calibrated, content):
    (calibrated / "formula.json").write_text(content)
    assert "formula.json" in next(line for line in words(calibrated).splitlines() if line.startswith("Left out"))


def test_a_holdout_that_has_not_finished_claims_nothing(calibrated):
    with closing(sqlite3.connect(calibrated / "runs.db")) as database, database:
        database.execute("DELETE FROM claim")
    found = words(calibrated)
    assert found.startswith("A formula was fitted, but it has not been tested")
    assert "No gain is claimed for second/" in found
    assert "gains" not in figures(calibrated)


def test_a_claim_is_found_by_the_ids_of_its_runs_and_not_through_any_other_file(calibration, calibrated):
    before = words(calibrated)
    for name in ("holdout.json", "search.json", "study.db"):
        (calibrated / name).unlink()
    assert words(calibrated) == before
    (claim,) = Ledger(calibrated).all(ClaimRow)
    table = load_results(calibrated).runs.query("role == 'claim' and stage == 3").set_index("run_id")
    assert table.claim_loss[claim.runs["formula"]].mean() == pytest.approx(calibration.comparisons[0].loss)


def test_a_formula_fitted_after_the_holdout_does_not_inherit_its_gain(calibrated):
    frozen = load_formula(calibrated)
    frozen.replace(formula=frozen.formula.replace(floor=0.77, ceiling=0.77)).save(calibrated / "formula.json")
    found = words(calibrated)
    assert "an earlier formula" in found.splitlines()[0]
    assert "says nothing about that" in found


def test_a_search_that_went_on_no_longer_has_its_winner(calibrated, tiny, monkeypatch):
    monkeypatch.delattr(Search, "name_winner")
    with pytest.raises(AttributeError):
        run_search(tiny, output_dir=calibrated, trials=9)
    assert [search.winner for search in read_findings(calibrated).searches] == [None] * 3
    assert "has not named its winners" in words(calibrated)


def test_a_second_holdout_in_the_folder_is_told_from_the_first(calibrated, tiny, workspace):
    holdout("published", tiny, output_dir=calibrated, cache_dir=workspace / "cache", device="cpu")
    published = load_formula("published").formula
    assert [of.formula for of in read_findings(calibrated).tested] == [published, load_formula(calibrated).formula]
    assert words(calibrated).startswith("On text not verified as held out")
    assert list(plan_sections(read_findings(calibrated))[0].formulas.values()) == [
        f"dropout = {formula}" for formula in (published, load_formula(calibrated).formula)
    ]


def test_a_joint_search_over_shared_cells(workspace, tmp_path):
    study = TINY_STUDY.replace('"first.txt"', json.dumps(str(workspace / "first.txt")))
    study = study.replace(', { model = "1x2x48" }', "").replace("trials = 8", 'trials = 3\nscope = "shared"')
    study = study.replace("batch = 4", "batch = 4\nleaders = 1\nleader_seeds = 1\nknobs = { lr = [1e-3, 1e-2] }")
    (tmp_path / "joint.toml").write_text(study)
    report = run_search(tmp_path / "joint.toml", output_dir=tmp_path / "out", cache_dir=workspace / "cache")
    findings = read_findings(report.output_dir)
    assert [(len(of.cells), of.is_control, of.winner) for of in findings.searches] == [
        (2, False, report.studies[0].winner),
        (2, True, report.studies[1].winner),
    ]
    assert [claim.candidate.loss for claim in findings.claims] == [of.loss for of in report.comparisons]
    assert words(report.output_dir).startswith(
        "On the corpus that was searched, the joint schedule beat every control in"
    )
    assert words(report.output_dir).count("leaves out the randomness of the searches") == 1
    assert findings.unfinished == []
    drawn = figures(report.output_dir)
    assert ["static control" in drawn[name].caption for name in ("progress", "control-progress")] == [False, True]


def test_a_control_at_the_end_of_its_range_is_noted(tiny, tmp_path, cli):
    study = load_study(tiny)
    search = study.search.replace(knobs={"lr": (1e-4, 2e-4)}, trials=8, leaders=0)
    report = run_search(study.replace(cells=(), search=search), output_dir=tmp_path / "out")
    (note,) = (note for note in report.notes if "static control: its best" in note and "lr (0.0002)" in note)
    assert note in words(report.output_dir)
    assert note in cli("search", tmp_path / "out/study.resolved.toml", "--output-dir", "out")


def test_gains_from_run_are_no_claim(tmp_path):
    plant(tmp_path, [*statics(0.1, 0.2, 0.3), Schedule("decay", BEST)])
    found = words(tmp_path)
    assert "decay ended at 4.0200 nats, 0.020 below the best static rate, 0.2, and was ahead on 3 of 3 seeds." in found
    assert "no claim" in found and "nothing held out" in found
    assert "edge" not in found and "interval" not in found


def test_one_seed_has_no_band_and_a_best_rate_at_the_edge_is_flagged(tmp_path):
    plant(tmp_path, [*statics(0.05, 0.1), Schedule("decay", BEST)], seeds=[1])
    assert "edge of those tried" in words(tmp_path) and "One seed has no spread" in words(tmp_path)
    assert not any("fill" in trace for trace in figures(tmp_path)["validation"].data)


def test_bands_span_the_seeds_and_rules_end_the_stages(tmp_path):
    plant(tmp_path, [Schedule("decay", BEST)])
    figure = figures(tmp_path)["validation"]
    band, mean = figure.data
    assert (mean["x"][-1], mean["y"][-1], len(mean["x"])) == (256_000, 4.02, 20)
    assert [y for x, y in zip(band["x"], band["y"], strict=True) if x == 256_000] == [4.03, 4.01]
    assert [shape["x0"] for shape in figure.layout["shapes"]] == [51_200 * stage for stage in range(1, 6)]


def test_a_lucky_seed_does_not_make_a_rate_the_best(tmp_path):
    plant(tmp_path, [*statics(0.1, 0.2), Schedule("decay", BEST)], seeds=[1, 20])
    plant(tmp_path, statics(0.35), seeds=[1])
    assert "the best static rate, 0.2," in words(tmp_path)
    assert line(figures(tmp_path)["static"], "static rates")["y"] == [4.135, 4.125, 4.1475]


def test_schedules_that_share_no_seed_are_not_ranked_together(tmp_path):
    plant(tmp_path, [*statics(0.1), Schedule("early", BEST)], seeds=[20, 21])
    plant(tmp_path, [*statics(0.1), Schedule("late", (0.1,) * 4 + (0,))], seeds=[1, 2])
    assert "seeds 20 21: early ended at 4.2050 nats, 0.030 below" in words(tmp_path)
    tables = [section.tables[0] for section in plan_sections(read_findings(tmp_path))]
    assert [[row[0] for row in of.rows] for of in tables] == [["late", "static_0.1"], ["early", "static_0.1"]]


def test_the_page_has_every_command_with_its_study_and_its_notes(tiny, tmp_path):
    reports = [
        run(tiny, stage_steps=1, dropout_rates=[0.1, 0.2], seeds=[seed], output_dir=tmp_path) for seed in (71, 72)
    ]
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("dropout-decay run ") == 2 and "    71,\n" in page and "    72,\n" in page
    assert all(of.notes and note in page for of in reports for note in of.notes)


def test_a_diverged_run_is_marked_and_never_best(tmp_path):
    plant(tmp_path, [Schedule("wild", BEST, lr=1), *statics(0.1, 0.2)])
    assert "3 of 9 runs diverged" in words(tmp_path) and "from static_0.2" in words(tmp_path)
    losses = line(figures(tmp_path)["validation"], "wild (diverged)")["y"]
    assert [loss is None for loss in losses] == [False] * 8 + [True] * 12


@pytest.mark.parametrize(("role", "expected"), [("run", "every schedule diverged"), ("search", "3 of 3 runs diverged")])
def test_a_folder_in_which_everything_diverged(tmp_path, role, expected):
    plant(tmp_path, [Schedule("trial_0", BEST, lr=1)], role=role)
    assert expected in words(tmp_path)


def test_compute_counts_a_shared_beginning_once(tmp_path):
    trials = [BEST, (*BEST[:3], 0.5, 0.5), (0.5, *BEST[1:]), BEST]
    plant(tmp_path, [Schedule(f"trial_{number}", rates) for number, rates in enumerate(trials)], (1, 2), "search")
    assert read_findings(tmp_path).searches[0].compute_spent() == pytest.approx([2, 2.8, 4.8, 4.8])


def test_an_unfinished_job_says_so(tmp_path):
    Ledger(tmp_path, create=True)
    assert words(tmp_path).startswith("No run has finished yet.")
    trials = random_trials(4)
    plant(tmp_path, trials[:3], [1], "search").add(LabelRow("unfinished", "search", "trial_3", "planted"))
    assert "Only 3 of the 4 runs" in words(tmp_path)
    assert "<b>Unfinished.</b>" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_cell_needs_no_protocol_trace_or_training_loss(tmp_path):
    plant(tmp_path, [*statics(0.1, 0.2), Schedule("decay", BEST)], protocol=None)
    drawn = figures(tmp_path)
    assert "training" not in drawn and "decay ended at 4.0200" in words(tmp_path)
    assert line(drawn["validation"], "decay")["x"] == [100, 400, 900, 1600, 2500]


def test_a_report_imports_nothing_heavy(calibrated):
    script = (
        "import pathlib, sys; from dropout_decay.studies.commands.report import write_report; "
        "write_report(pathlib.Path(sys.argv[1]), ['csv']); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, calibrated], text=True).split()
    assert not {"torch", "optuna", "pandas", "scipy"} & set(modules)


def test_bad_input_is_refused(tmp_path):
    with pytest.raises(InputError, match="not an output folder"):
        write_report(tmp_path)
    with pytest.raises(InputError, match="Did you mean 'tex'"):
        write_report(tmp_path, ["latex"])
