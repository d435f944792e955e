import math

import optuna
import pandas as pd
import pytest

from dropout_decay import InputError, load_study, run_search
from dropout_decay.schedules.formula.terms import PUBLISHED


@pytest.fixture
def one_cell(tiny):
    study = load_study(tiny)
    return study.replace(cells=(), protocol=study.protocol.replace(stage_steps=4))


def trials(folder):
    return optuna.load_study(study_name=None, storage=f"sqlite:///{folder}/study.db").trials


def history(folder):
    return [(trial.params, trial.values, trial.intermediate_values) for trial in trials(folder)]


def test_a_trial_records_its_schedule_stage_losses_and_mean_final_loss(one_cell, tmp_path):
    run_search(one_cell.replace(search=one_cell.search.replace(seeds=(1, 2))), output_dir=tmp_path)
    table = pd.read_parquet(tmp_path / "results.parquet")
    found = trials(tmp_path)
    assert [trial.state.name for trial in found] == ["COMPLETE"] * 8
    assert found[0].user_attrs["dropout"] == pytest.approx(PUBLISHED.rates(one_cell.protocol.stages), abs=0.03)
    for trial in found:
        rows = table[(table.schedule == f"trial_{trial.number}") & (table.role == "search")].groupby("stage")
        assert set(rows.size()) == {2}
        assert trial.intermediate_values == pytest.approx(rows.val_loss.mean().to_dict())
        assert trial.user_attrs["train_loss"] == pytest.approx(rows.train_loss.mean().tolist(), abs=1e-4)
        assert trial.value == trial.intermediate_values[3]
        assert trial.user_attrs["dropout"] == rows.dropout.first().tolist()


def test_a_larger_budget_extends_a_study(one_cell, tmp_path):
    run_search(one_cell, output_dir=tmp_path, trials=3)
    before = history(tmp_path)
    assert run_search(one_cell, output_dir=tmp_path, trials=6).studies[0].trials == 6
    assert history(tmp_path)[:3] == before


def test_another_study_in_the_same_folder_is_refused_with_the_difference(one_cell, tmp_path):
    run_search(one_cell, output_dir=tmp_path, trials=1)
    with pytest.raises(InputError, match=r"cell #1 lr: 0.01 there, 0.02 now"):
        run_search(one_cell, output_dir=tmp_path, lr=0.02)
    narrower = one_cell.replace(search=one_cell.search.replace(family="static", options={"rate": (0.1, 0.2)}))
    with pytest.raises(InputError, match="search options"):
        run_search(narrower, output_dir=tmp_path)
    assert len(trials(tmp_path)) == 1


def test_a_diverged_trial_is_infinite_not_failed(one_cell, tmp_path):
    run_search(one_cell, output_dir=tmp_path, lr=1e30)
    assert [(trial.state.name, trial.value) for trial in trials(tmp_path)] == [("COMPLETE", math.inf)] * 8


def test_any_folder_name_holds_its_own_database(one_cell, tmp_path):
    folder = tmp_path / "a b?c=1 #%20é[x]"
    run_search(one_cell, output_dir=folder, trials=1)
    assert list(tmp_path.rglob("study.db")) == [folder / "study.db"]
    assert list(tmp_path.iterdir()) == [folder]
