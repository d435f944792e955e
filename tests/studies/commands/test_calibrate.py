import pytest

from dropout_decay import calibrate, fit, load_formula, load_study, prepare, run, status
from dropout_decay.model.gpt.stack import Stack
from dropout_decay.schedules.formula.frozen import unpack_hashes
from dropout_decay.search.fit.evidence import gather
from dropout_decay.studies.commands.calibrate import checked_calibration
from dropout_decay.studies.config.study import preset_names
from tests.support import strict_json


def test_the_folder_holds_the_studies_tables_and_a_formula_with_its_provenance(calibration, tiny):
    names = {path.name for path in calibration.output_dir.iterdir()}
    assert {"study.db", "results.parquet", "formula.json", "holdout.json", "study.resolved.toml"} <= names
    frozen = load_formula(calibration.formula)
    assert frozen.formula == calibration.fit.fitted
    assert [corpus.fingerprint for corpus in frozen.corpora] == [prepare(tiny).fingerprint]
    assert {cell.protocol_fingerprint for cell in frozen.cells} == {
        protocol.fingerprint for _, protocol in load_study(tiny).search_cells()
    }
    assert {"python", "torch", "optuna"} <= set(frozen.versions)
    assert all(of.is_holdout for of in calibration.comparisons)


def test_the_same_command_again_trains_nothing(calibration, tiny, monkeypatch, cli):
    monkeypatch.delattr(Stack, "train")
    assert calibrate(tiny, output_dir=calibration.output_dir).comparisons == calibration.comparisons
    command = ["calibrate", tiny, "--output-dir", calibration.output_dir]
    assert strict_json(cli(*command, "--json"))["formula"] == str(calibration.formula)
    assert "holdout: the corpus is new; the model is not new" in cli(*command)


@pytest.mark.parametrize("source", [".", "results.parquet", "results.csv"])
def test_fit_alone_gives_the_same_formula_and_leaves_out_the_holdout(calibration, tmp_path, source):
    report = fit(calibration.output_dir / source, tmp_path / "again.json")
    assert (report.fitted, report.n_cells) == (calibration.fit.fitted, 3)


def test_a_corpus_read_to_two_lengths_is_recorded_once_with_the_passages_of_both(tiny, tmp_path):
    short = {"stream_token_caps": [200, 400], "dropout_rates": [0, 0.1, 0.2, 0.3], "seeds": [1], "stage_steps": 2}
    long = short | {"stream_token_caps": [200, 4000]}
    folders = [run(tiny, **sizes, output_dir=tmp_path / name).output_dir for name, sizes in (("a", short), ("b", long))]
    first, second = (set(unpack_hashes(gather([folder]).corpora[0].passages)) for folder in folders)
    (both,) = gather(folders).corpora
    assert first != second
    assert unpack_hashes(both.passages) == sorted(first | second)


def test_status_counts_the_runs(calibration):
    found = status(calibration.output_dir)
    assert [(of.role, of.runs_finished) for of in found.cells if of.role != "selection"] == [
        *[("search", 8), ("confirm", 6)] * 3,
        ("claim", 12),
    ]
    assert found.formula == calibration.formula


@pytest.mark.parametrize("name", ["quick", "recipe", "fixed", "broad", "laptop", "desktop", "reference"])
def test_the_calibration_presets_can_identify_a_formula(name):
    study = load_study(name)
    checked_calibration(study)
    assert study.search.leaves_trials_open or study.search.trials * len(study.cells) >= 24


@pytest.mark.parametrize("name", preset_names())
def test_a_preset_printed_as_toml_loads_as_itself(cli, tmp_path, name):
    (tmp_path / "mine.toml").write_text(cli("run", name, "--print-toml"), encoding="utf-8-sig", newline="\r\n")
    assert load_study(tmp_path / "mine.toml") == load_study(name)


def test_a_dry_run_counts_the_runs_and_writes_nothing(cli, tiny, tmp_path):
    plan = strict_json(cli("calibrate", tiny, "--dry-run", "--json"))
    assert [(cell["role"], cell["runs"]) for cell in plan["cells"]] == [*[("search", 14)] * 3, ("holdout", 24)]
    assert plan["seconds"] > 0 and plan["memory_bytes"] > 0
    assert "static_0.14" in cli("run", tiny, "--dry-run")
    assert list(tmp_path.iterdir()) == []
