"""A recipe's calibration and controls, on made-up losses."""

import random
from functools import partial

import pytest

import dropout_decay as dd
from tests.search.fit.planted_recipe import CELLS, RECIPE, loss_above_best

KNOBS = {"lr": [3e-4, 3e-2], "cooldown": [0.05, 1], "warmup": 0.03, "weight_decay": {"scale": 10}}


def train(schedule, seed, stages):
    final = 4 + loss_above_best(schedule, stages) + random.Random(str([schedule, seed])).gauss(0, 0.0005)
    return {"val": [final] * len(stages), "claim": final + 0.1}


def cell(protocol, corpus="planted"):
    sizes = {"params": protocol.params, "unique_tokens": protocol.stream_token_caps}
    sizes["stage_tokens"] = protocol.stages[0].sampled_tokens
    return dd.OwnCell(partial(train, stages=protocol.stages), model=protocol.model, corpus=corpus, version="1", **sizes)


def test_a_calibration_freezes_every_knob_and_splits_its_gain(tmp_path):
    study = dd.Study(search={"knobs": KNOBS, "trials": 16, "batch": 8, "leaders": 0}, holdout={"selection_seeds": 1})
    unseen = CELLS[0].replace(model="2x4x96", stage_steps=250)
    cells = {"cells": [*map(cell, CELLS[::2])], "holdout_cells": [cell(unseen, "new")]}
    report = dd.calibrate(study, **cells, output_dir=tmp_path)
    recipe = report.fit.fitted.schedule(unseen.stages, "")
    assert recipe.warmup == 0.03
    assert loss_above_best(recipe, unseen.stages) < 0.015
    assert [of.control for of in report.comparisons] == ["tuned_static", "tuned_off_last"]
    split = report.cells[0].split
    assert split.from_scheduling == pytest.approx(report.comparisons[0].gain)
    assert split.from_optimizer > 0.05 and split.total == pytest.approx(split.from_optimizer + split.from_scheduling)
    assert "scheduling adds" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_controls_walk_from_a_poor_recipe_to_the_best_constants(tmp_path):
    stages = CELLS[1].stages
    best = RECIPE.schedule(stages, "best")
    poor = dd.Schedule(
        "poor", [0.5] * 3, lr=best.lr / 8, cooldown=0.1, weight_decay=[of * 3 for of in best.weight_decay]
    )
    report = dd.holdout(poor, cells=[cell(CELLS[1])], selection_seeds=1, output_dir=tmp_path)
    (found,) = report.cells
    static, off_last = (dd.Schedule("", **found.schedules[name]) for name in ("tuned_static", "tuned_off_last"))
    assert len(set(static.dropout)) == len(set(static.weight_decay)) == 1
    assert loss_above_best(static, stages) < 0.01
    assert off_last.dropout[-1] == 0 < off_last.dropout[0]
    assert (found.verdict, found.hardest_control) == ("worse", "tuned_static")


def test_run_trains_a_recipe_and_the_protocols_flags_set_only_what_it_leaves(cli, tiny, tmp_path):
    laws = {"lr": {"coefficients": {"intercept": -2}}, "cooldown": {"coefficients": {"intercept": -1}}}
    dd.load_formula("published").replace(formula=RECIPE.replace(knobs=laws)).save(tmp_path / "mine.json")
    flags = "--formulas mine.json default --lr 0.002 --weight-decay 0.7 --seeds 1 --stage-steps 2 --output-dir out"
    cli("run", tiny, *flags.split())
    knobs = dd.load_results("out").runs.groupby("schedule")[["lr", "cooldown", "weight_decay"]].first()
    assert knobs.T.to_dict("list") == {"mine": [0.01, 0.1, 0.7], "default": [0.002, 0, 0.7]}
