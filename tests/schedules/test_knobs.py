import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dropout_decay as dd
from dropout_decay import InputError
from dropout_decay.model.gpt.stack import Stack
from dropout_decay.schedules.knobs import KNOBS, Knob
from dropout_decay.schedules.schedule import Schedule
from tests.support import SMALL

FOUR_STEPS = SMALL.replace(stage_steps=4, lr=1.0)


def whole_run(**knobs):
    schedule = Schedule("test", **{"dropout": (0.2, 0.8)} | knobs)
    first, second = (FOUR_STEPS.knob_values(schedule, stage) for stage in (0, 1))
    return [np.concatenate([first[name], second[name]], -1) for name in first]


def test_a_plain_schedule_keeps_the_protocols_optimizer():
    dropout, lr, decay = whole_run()
    assert dropout.tolist() == [[0.2] * 4 + [0.8] * 4] * 3
    assert (lr.tolist(), decay.tolist()) == ([1.0] * 8, [0.1] * 8)


def test_values_worked_by_hand():
    dropout, lr, decay = whole_run(ramp=1, lr=8.0, warmup=0.25, cooldown=0.5, weight_decay=(0.5, 0))
    assert dropout[0] == pytest.approx([0.05, 0.15, 0.25, 0.35, 0.725, 0.775, 0.825, 0.875])
    assert lr == pytest.approx([2, 6, 8, 8, 7, 5, 3, 1])
    assert decay.tolist() == [0.5] * 4 + [0] * 4
    assert whole_run(dropout=(0.2, 0.2), sites=(3, 0, 1))[0][:, 0] == pytest.approx([0.45, 0, 0.15])


@given(st.floats(0, 0.33), st.floats(-1, 1), st.tuples(st.floats(0, 5), st.floats(0, 5), st.floats(0.1, 5)))
def test_dropout_is_the_stages_mean_whatever_the_ramp_and_sites(rate, ramp, sites):
    schedule = Schedule("test", (rate, 0), ramp, sites)
    rates = SMALL.knob_values(schedule, 0)["dropout"]
    assert rates.mean() == pytest.approx(rate)
    assert 0 <= rates.min() <= rates.max() < 1
    assert Schedule("test", **schedule.definition()) == schedule


@pytest.mark.parametrize(
    "knobs",
    [
        {"ramp": 1.5},
        {"sites": (0, 0, 0)},
        {"sites": (1, 1)},
        {"sites": (9, 1, 1)},
        {"lr": 0},
        {"lr": [0.1, 0.2]},
        {"weight_decay": 0.1},
        {"weigth_decay": (0, 0)},
        {"warmup": np.nan},
        {"weight_decay": (-1, 0)},
    ],
)
def test_impossible_knobs_are_refused(knobs):
    with pytest.raises(InputError, match="mine: "):
        Schedule("mine", (0.5, 0.1), **knobs)


@pytest.fixture
def add_knob(monkeypatch):
    """Registers a made-up knob. Like a real one, it takes a row in the table and one change where it is applied."""

    def add(**about):
        monkeypatch.setitem(KNOBS, "lr_scale", Knob("lr_scale", 1.0, 0, 8, **about))
        plan = Stack._plan
        monkeypatch.setattr(
            Stack, "_plan", lambda stack, cap, of: plan(stack, cap, of | {"lr": of["lr"] * of["lr_scale"]})
        )

    return add


def study_file(tiny, tmp_path, ending, search=""):
    text = tiny.read_text().replace('"first.txt"', json.dumps(str(tiny.with_name("first.txt"))))
    (tmp_path / "study.toml").write_text(text.replace("[search]", f"[search]\n{search}") + ending)
    return tmp_path / "study.toml"


@pytest.mark.parametrize(("by_stage", "value", "n_trained"), [(False, "0.5", 3), (True, "[1, 1, 0.5]", 1)])
def test_a_new_knob_reaches_the_cache_key_the_table_and_the_report(
    add_knob, tiny, tmp_path, by_stage, value, n_trained
):
    plain = "[run.schedules]\nplain = [0.3, 0.2, 0.1]\n"
    settings = {"seeds": [1], "stage_steps": 4, "cache_dir": tmp_path / "cache"}
    before = dd.run(study_file(tiny, tmp_path, plain), output_dir=tmp_path / "before", **settings)
    scaled = f"{plain}scaled = {{ dropout = [0.3, 0.2, 0.1], lr_scale = {value} }}"
    with pytest.raises(InputError, match="unknown key 'lr_scale'"):
        dd.load_study(study_file(tiny, tmp_path, scaled))

    add_knob(by_stage=by_stage)
    after = dd.run(study_file(tiny, tmp_path, scaled), output_dir=tmp_path / "after", **settings)
    assert after.stages_trained == n_trained
    assert after.runs[0] == before.runs[0]
    assert after.runs[1].val_loss[-1] != before.runs[0].val_loss[-1]
    old, new = (pd.read_parquet(of.output_dir / "results.parquet").query("stage == 3") for of in (before, after))
    assert new.lr_scale.tolist() == [1, 0.5]
    assert new.run_id.iloc[0] == old.run_id.iloc[0] != new.run_id.iloc[1]
    assert re.search(r"<td>lr_scale (1 1 )?0.5</td>", (after.output_dir / "report.html").read_text(encoding="utf-8"))
    with pytest.raises(InputError, match="lr_scale must be at least 0 and at most 8, not 9"):
        Schedule("mine", [0.1], lr_scale=[9] if by_stage else 9)


@pytest.mark.parametrize(("by_stage", "setting"), [(False, "[0.2, 2]"), (True, "{ scale = 3 }")])
def test_a_new_knob_can_be_searched_and_leaves_an_earlier_search_as_it_was(add_knob, tiny, tmp_path, by_stage, setting):
    def search(folder, knobs=""):
        study = dd.load_study(study_file(tiny, tmp_path, "", f"leaders = 0\n{knobs}")).replace(cells=())
        return dd.run_search(study, trials=3, stage_steps=2, output_dir=tmp_path / folder)

    earlier = search("earlier")
    add_knob(by_stage=by_stage)
    assert (search("earlier").studies, search("earlier").stages_trained) == (earlier.studies, 0)
    joint, control = search("joint", f"knobs.lr_scale = {setting}").studies
    assert "lr_scale" in joint.schedule.keys() & control.schedule.keys()
    with pytest.raises(InputError, match="holds another search"):
        search("earlier", f"knobs.lr_scale = {setting}")


def test_a_new_knob_reaches_a_users_optimizer_under_its_own_name(monkeypatch):
    monkeypatch.setitem(KNOBS, "momentum", Knob("momentum", None, 0, 1, by_stage=True))
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    dd.DropoutScheduler(model, Schedule("mine", [0.2, 0.1], momentum=[0.8, 0.5]), 1, optimizer=optimizer).seek(1)
    assert optimizer.param_groups[0]["momentum"] == 0.5


def test_a_new_setting_of_the_protocol_changes_its_fingerprint_only_when_it_is_used():
    class Later(dd.Protocol):
        label_smoothing: float = 0.0

    assert Later().fingerprint == dd.Protocol().fingerprint != Later(label_smoothing=0.1).fingerprint
