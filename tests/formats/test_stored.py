"""What each release stored opens whole, and what a later one stores is refused by name."""

import json
import re
import shutil
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch

import dropout_decay as dd
from dropout_decay.model.gpt.stack import Stack
from dropout_decay.search.runs.ledger import Ledger
from tests.formats.write import ENGINE, KEPT, small_scheduler

ARCHIVES = sorted(Path(__file__).parent.glob("*.zip"))
only_version_1 = pytest.mark.parametrize("facts", ARCHIVES[:1], indirect=True, ids=["v1"])


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def facts(request, tmp_path, monkeypatch):
    """Unpacks an archive into the working folder, and gives what its release found."""
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("facts.json").read_text())


def test_a_calibration_resumes_with_its_results_and_extends(facts, monkeypatch):
    stored = pd.read_parquet("calibration/results.parquet")
    assert dd.status("calibration").state == "finished"
    assert list(dd.load_results("calibration").comparisons.gain) == facts["gains"]
    assert "holdout" in dd.report("calibration").report.read_text(encoding="utf-8")
    with monkeypatch.context() as patch:
        patch.delattr(Stack, "train")
        report = dd.run_search("calibration/study.resolved.toml", output_dir="calibration", **ENGINE)
    assert [study.trials for study in report.studies] == [8] * 3
    pd.testing.assert_frame_equal(pd.read_parquet("calibration/results.parquet")[stored.columns], stored)
    assert dd.run_search("tiny.toml", output_dir="calibration", trials=9, **ENGINE).studies[0].trials == 9


@pytest.mark.parametrize("source", ["calibration", "calibration/results.parquet", "calibration/results.csv"])
def test_results_are_fitted_as_the_formula_records(facts, source):
    frozen = dd.load_formula("calibration")
    assert frozen.formula.coefficients == facts["coefficients"]
    assert dd.fit(source, "again.json").n_runs == sum(cell.n_runs for cell in frozen.cells)


def test_tokens_losses_checkpoints_and_weights_are_used_as_they_are(facts):
    for corpus in Path().glob("*.txt"):
        corpus.unlink()
    shutil.rmtree(next(Path("cache").glob("second-*")))
    settings = {"use_cached_data": True, **KEPT, **ENGINE}
    same = dd.run("tiny.toml", schedules={"same": [0.3, 0.2, 0.1]}, output_dir="same", **settings)
    assert (same.stages_trained, list(same.runs[0].val_loss)) == (0, facts["kept_losses"])
    again = dd.run("tiny.toml", schedules={"same": [0.3, 0.2, 0.1]}, output_dir="same", keep_weights=True, **settings)
    assert again.stages_trained == 1
    for folder in ("run", "same"):
        assert dd.inspect_tokens("some text to read", folder).runs[0].mean_loss == pytest.approx(
            facts["token_loss"], 1e-4
        )


@pytest.mark.parametrize("facts", ARCHIVES[1:], indirect=True, ids=lambda path: path.stem)
def test_a_scheduler_goes_on_from_its_state(facts):
    scheduler, state = small_scheduler(), torch.load("scheduler.pt")
    scheduler.load_state_dict(state)
    assert (scheduler.state_dict()["step"], scheduler.state_dict()["last_rates"]) == (3, state["last_rates"])


@only_version_1
def test_a_folder_whose_tokens_are_gone_says_why_it_cannot_be_resumed(facts, cli):
    shutil.rmtree("cache")
    before = Path("calibration/results.csv").read_bytes()
    assert re.search(r"cannot be resumed.*other tokens.*another --output-dir", cli(*RESUME.split(), status=2))
    assert Path("calibration/results.csv").read_bytes() == before
    assert "An earlier release split it" in dd.report("calibration").report.read_text(encoding="utf-8")


@only_version_1
def test_reading_an_old_ledger_leaves_it_alone_and_a_job_migrates_it_whole(facts):
    path = Path("calibration/runs.db")
    before, read = path.read_bytes(), dd.load_results("calibration")
    dd.status("calibration"), dd.report("calibration"), dd.fit("calibration", "again.json")
    assert path.read_bytes() == before
    Ledger(path.parent, create=True)
    assert path.read_bytes() != before
    for name in ("comparisons", "trials", "runs", "trace", "stages"):
        pd.testing.assert_frame_equal(getattr(dd.load_results("calibration"), name), getattr(read, name))


@only_version_1
def test_an_old_job_that_was_killed_in_the_middle_of_a_batch_goes_on(facts):
    for name in ("search.json", "holdout.json", "formula.json"):
        Path("calibration", name).unlink()
    late = "SELECT trial_id FROM trials WHERE number >= 6"
    for statement in (
        "DELETE FROM runs WHERE schedule IN (SELECT schedule FROM labels WHERE name IN ('trial_6', 'trial_7'))",
        "DELETE FROM labels WHERE role != 'search'",
    ):
        in_sqlite(statement)("calibration/runs.db")
    for statement in (
        *(f"DELETE FROM {table} WHERE trial_id IN ({late})" for table in ("trial_values", "trial_intermediate_values")),
        "UPDATE trials SET state = 'RUNNING' WHERE number >= 6",
    ):
        in_sqlite(statement)("calibration/study.db")
    stored = pd.read_parquet("calibration/results.parquet").query("role == 'search'")
    assert "not named its winners" in " ".join(dd.load_results("calibration").notes)
    dd.run_search("tiny.toml", output_dir="calibration", **ENGINE)
    resumed = pd.read_parquet("calibration/results.parquet").query("role == 'search'")
    assert list(resumed.definition) == list(stored.definition)


def in_text(path):
    path.write_text(re.sub(r'(format_version"?\s*[:=]\s*)\d+', r"\g<1>99", path.read_text(), count=1))


def in_sqlite(statement):
    def change(path):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(statement)

    return change


def in_table(path):
    table = (pd.read_csv if path.suffix == ".csv" else pd.read_parquet)(path).assign(format_version=99)
    table.to_csv(path, index=False) if path.suffix == ".csv" else table.to_parquet(path)


def in_weights(path):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() | {"format_version": "99"}
    path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes()), metadata))


RESUME = "calibrate tiny.toml --output-dir calibration --cache-dir cache"


@pytest.mark.parametrize(
    ("pattern", "change", "command"),
    [
        ("calibration/formula.json", in_text, "schedule calibration"),
        ("calibration/formula.json", in_text, RESUME),
        ("calibration/holdout.json", in_text, RESUME),
        ("calibration/activity.json", in_text, "status calibration"),
        ("calibration/study.resolved.toml", in_text, "search calibration/study.resolved.toml"),
        ("calibration/runs.db", in_sqlite("PRAGMA user_version = 99"), "status calibration"),
        ("calibration/study.db", in_sqlite("UPDATE alembic_version SET version_num = 'v99'"), RESUME),
        ("calibration/results.csv", in_table, "fit calibration/results.csv --out f.json"),
        ("calibration/results.parquet", in_table, "fit calibration/results.parquet --out f.json"),
        ("cache/*/token-cache.json", in_text, "prepare --study tiny.toml --use-cached-data --cache-dir cache"),
        ("run/weights/*/*", in_weights, "inspect tokens text run"),
    ],
)
def test_a_file_from_a_later_release_is_refused_by_name_and_left_alone(facts, cli, pattern, change, command):
    paths = sorted(Path().glob(pattern))
    for path in paths:
        change(path)
    before = paths[0].read_bytes()
    error = cli(*command.split(), status=2)
    assert paths[0].name in error and "version" in error
    assert paths[0].read_bytes() == before
