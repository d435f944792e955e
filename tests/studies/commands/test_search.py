import json

import numpy as np
import optuna
import pandas as pd
import pytest

from dropout_decay import InputError, calibrate, load_formula, load_study, run, run_search, schedule


@pytest.fixture
def study(tiny):
    def with_search(cells=(), **search):
        base = load_study(tiny)
        return base.replace(
            cells=cells, protocol=base.protocol.replace(stage_steps=5), search=base.search.replace(**search)
        )

    return with_search


def finals(folder):
    return pd.read_parquet(folder / "results.parquet").query("stage == 3")


def optuna_study(folder, name=None):
    return optuna.load_study(study_name=name, storage=f"sqlite:///{folder}/study.db")


def test_the_winner_is_named_after_the_leaders_ran_on_fresh_seeds(study, tmp_path):
    report = run_search(study(), output_dir=tmp_path)
    table, (found,) = finals(tmp_path), report.studies
    leaders = table.query("role == 'search'").nsmallest(3, "val_loss").schedule
    confirmed = table.query("role == 'confirm'")
    assert set(confirmed.schedule) == set(leaders)
    assert len(set(confirmed.seed) - {1}) == 2
    assert f"trial_{found.winner}" == table[table.schedule.isin(leaders)].groupby("schedule").val_loss.mean().idxmin()
    assert optuna_study(tmp_path).user_attrs["winner"] == found.winner
    assert report.stages_reused > 0  # the default sampler branches from its earlier trials


def test_a_joint_search_faces_a_static_control_with_the_same_budget(study, tmp_path, cli):
    knobs = {"ramp": [0, 1], "attention": [0, 2], "lr": [1e-3, 3e-2], "cooldown": 0.2, "weight_decay": {"scale": 2}}
    joint = study(knobs=knobs, trials=6, leaders=2, leader_seeds=1)
    report = run_search(joint, output_dir=tmp_path / "out")
    ours, control = report.studies
    assert (ours.trials, control.trials) == (6, 6)
    assert set(control.params) == {"rate", "attention", "lr", "weight_decay_rate"}
    assert len({*control.schedule["dropout"]}) == len({*control.schedule["weight_decay"]}) == 1
    assert control.schedule["cooldown"] == 0.2 and "ramp" not in control.schedule

    table, (comparison,) = finals(tmp_path / "out"), report.comparisons
    claims = table.query("role == 'claim'")
    assert not set(claims.seed) & set(table.query("role != 'claim'").seed)
    means = claims.groupby("schedule").claim_loss.mean()
    assert comparison.gain == pytest.approx(means["tuned_static"] - means["joint"])

    # The table stores the schedule whole, so it can be trained again.
    winner = table.query(f"role == 'search' and schedule == 'trial_{ours.winner}'").iloc[0]
    again = run(joint, schedules={"again": json.loads(winner.definition)}, seeds=[1], cache_dir=tmp_path / "empty")
    assert again.runs[0].val_loss[-1] == pytest.approx(winner.val_loss, abs=1e-3)
    assert "tuned_static" in cli("search", tmp_path / "out/study.resolved.toml", "--output-dir", "out")
    with pytest.raises(InputError, match="A formula cannot hold"):
        calibrate(study(cells=[{}, {"stage_steps": 9}, {"model": "1x2x48"}], knobs=knobs))


def test_coefficients_are_searched_directly_across_cells(study, tmp_path):
    shared = study([{}, {"stage_steps": 9}], family="pressure", scope="shared", trials=6, leaders=0)
    (found,) = run_search(shared, output_dir=tmp_path).studies
    assert {"capacity", "repetition", "intercept"} <= set(found.params)
    by_trial = finals(tmp_path).groupby("schedule").val_loss
    assert set(by_trial.size()) == {2}
    for trial in optuna_study(tmp_path).trials:
        assert trial.value == pytest.approx(by_trial.mean()[f"trial_{trial.number}"])


def test_a_study_starts_from_a_frozen_formula_and_then_from_its_neighbours(study, tmp_path):
    two = study([{}, {"stage_steps": 6}], start="default", options={"rate": (0, 0.9)}, leaders=0)
    first, second = run_search(two, output_dir=tmp_path).studies
    trials, next_door = (optuna_study(tmp_path, of.name).trials for of in (second, first))
    start, corrected = (trials[number].user_attrs["dropout"] for number in (0, two.search.batch))
    assert start == pytest.approx(schedule("default", two, stage_steps=6).dropout, abs=1e-6)
    best = min(next_door[: two.search.batch], key=lambda trial: trial.value)
    assert (
        np.subtract(corrected, start) @ np.subtract(best.user_attrs["dropout"], next_door[0].user_attrs["dropout"]) > 0
    )


def test_a_fixed_ramp_is_frozen_with_the_formula(tiny, tmp_path):
    base = load_study(tiny)
    report = calibrate(base.replace(search=base.search.replace(knobs={"ramp": 1})), output_dir=tmp_path)
    assert load_formula(report.formula).formula.ramp == 1
    ramps = finals(tmp_path).query("role == 'claim'").groupby("schedule").ramp.max()
    assert ramps[ramps > 0].index.tolist() == ["formula"]


def test_a_pruner_is_opt_in_and_saves_stages(study, tmp_path):
    wide = {"sampler": "random", "trials": 32, "leaders": 0}
    whole = run_search(study(**wide), output_dir=tmp_path / "whole", cache_dir=tmp_path / "a")
    pruned = run_search(study(**wide, pruner="median"), output_dir=tmp_path / "pruned", cache_dir=tmp_path / "b")
    states = [trial.state.name for trial in optuna_study(tmp_path / "pruned").trials]
    assert len(states) == 32 and set(states) == {"COMPLETE", "PRUNED"}
    assert pruned.stages_trained < whole.stages_trained == 96
    assert len(finals(tmp_path / "pruned")) == states.count("COMPLETE")


def test_a_budget_of_time_ends_a_study_and_is_not_renewed_by_resuming(study, tmp_path):
    for _ in range(2):
        assert run_search(study(), minutes=1e-9, output_dir=tmp_path).studies[0].trials == 4


def test_a_grid_stops_when_it_is_used_up(study, tmp_path):
    run_search(study(family="static", options={"rate": (0, 0.4)}, sampler="grid", grid_points=5), output_dir=tmp_path)
    assert sorted(trial.params["rate"] for trial in optuna_study(tmp_path).trials) == pytest.approx(
        [0, 0.1, 0.2, 0.3, 0.4]
    )
