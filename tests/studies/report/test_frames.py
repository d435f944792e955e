from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go
import pytest

from dropout_decay import InputError, dry_run
from dropout_decay.cli.display import estimate
from dropout_decay.schedules.formula.frozen import FitSummary
from dropout_decay.schedules.formula.terms import Formula
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.rows import Comparison
from dropout_decay.studies.commands.holdout import HeldOutCell
from dropout_decay.studies.displayable import Displayable
from dropout_decay.studies.frames import load_results
from tests.studies.report.planted import BEST, HOSTILE, plant


@dataclass(frozen=True)
class Sample(Displayable):
    comparisons: list[Comparison]
    cells: list[HeldOutCell]
    fitted: Formula
    summary: FitSummary
    notes: list[str]


def test_a_folder_loads_as_frames(calibration):
    results = load_results(str(calibration.output_dir))
    pd.testing.assert_frame_equal(results.runs, pd.read_parquet(calibration.output_dir / "results.parquet"))
    assert results.comparisons.gain.tolist() == [of.gain for of in calibration.comparisons]
    assert results.trials.query("is_winner").trial.tolist() == [of.winner for of in calibration.studies]
    assert results.stages.passes[:3].tolist() == [20 * 64 / cap for cap in (200, 400, 1600)]
    assert results.formula == calibration.fit.fitted and len(results.trace) > len(results.runs)
    assert all(go.Figure(figure).data for figure in results.figures.values())
    assert results.verdict in results._repr_html_() and "trials: 24 rows" in repr(results)


def test_an_empty_folder_has_frames_that_can_be_queried(tmp_path):
    Ledger(tmp_path, create=True)
    results = load_results(tmp_path)
    assert results.runs.query("role == 'run' and stage == 1").empty and results.comparisons.gain.empty
    assert "No run has finished" in results._repr_html_()


def test_names_stay_text_in_a_notebook(tmp_path):
    plant(tmp_path, [Schedule(HOSTILE, BEST)], corpus=HOSTILE)
    shown = load_results(tmp_path)._repr_html_()
    assert "&lt;img src=x" in shown and "<img" not in shown


def test_a_report_gives_its_lists_of_records_as_frames(calibration):
    fit = calibration.fit
    sample = Sample([], calibration.cells, fit.fitted, fit.summary, [HOSTILE])
    assert sample.frame().gain.empty
    assert sample.frame("cells")["novelty.is_holdout"].tolist() == [True]
    assert sample.frame("summary.coefficients").name.tolist() == list(fit.summary.coefficients)
    shown = sample._repr_html_()
    assert str(fit.fitted) in shown and "&lt;img src=x" in shown and "<img" not in shown
    with pytest.raises(InputError, match="Did you mean 'cells'"):
        sample.frame("cell")


def test_a_dry_run_gives_passes_and_tokens_per_parameter(tiny, capsys):
    plan = dry_run("run", tiny, device="cpu")
    params, last = 12 * 32**2 + 2 * 300 * 32, plan.cells[0].stages[-1]
    assert (last.passes, last.repetition, last.tokens_per_param) == (1280 / 1600, 3840 / 1600, 3840 / params)
    assert plan.frame().params.tolist() == [params]
    estimate(plan)
    printed = " ".join(capsys.readouterr().out.split())
    assert "of Chinchilla's 20" in printed and "3 1,600 3,840 0.8 2.4 0.051 0.12 0.6%" in printed
