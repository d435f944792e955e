"""A user's function that trains one stage at a time."""

import json
import math
import runpy
import shutil
from pathlib import Path

import cloudpickle
import optuna
import pytest
import torch
from torch import nn

import dropout_decay as dd
from dropout_decay.base.progress import Progress
from dropout_decay.model.run import Run
from dropout_decay.search.runs.executor import Task
from dropout_decay.search.runs.own_cell import OwnExecutor
from dropout_decay.search.runs.stage_cache import StageCache

BEST, STUDY = (0.4, 0.3, 0.2, 0.1, 0.0), dd.Study(search={"leaders": 0})
FACTS = {"model": "net", "corpus": "mine", "params": 100_000, "stage_tokens": 50_000, "version": "1"}
FACTS["unique_tokens"] = [4000 * 2**stage for stage in range(5)]


class Planted:
    """Its checkpoint is a folder, which holds the rates so far."""

    def __init__(self, fails_at=None):
        self.calls, self.fails_at = [], fails_at

    def __call__(self, schedule, seed, stage, start, end):
        if len(self.calls) == self.fails_at:
            raise KeyboardInterrupt
        rates = [*(json.loads((start / "a/rates.json").read_text()) if start else []), schedule.dropout[stage]]
        self.calls.append((seed, *rates))
        (end / "a").mkdir(parents=True)
        (end / "a/rates.json").write_text(json.dumps(rates))
        return {"val": loss_after(rates), "train": 1.0}


def loss_after(rates):
    return 5 - 0.1 * len(rates) + sum((rate - best) ** 2 for rate, best in zip(rates, BEST, strict=False))


def search(train, folder, **settings):
    return dd.run_search(STUDY, cells=[dd.OwnCell(train, **FACTS)], output_dir=folder, **{"trials": 12} | settings)


def trained(train, schedules, cache, **facts):
    cell, runs = dd.OwnCell(train, **FACTS | facts), {str(n): Run(of, 1) for n, of in enumerate(schedules)}
    tasks = [Task(cloudpickle.loads(cloudpickle.dumps(cell)), runs, range(len(cell.stages)))]
    ended = list(OwnExecutor(cache, Progress()).train(tasks))
    return [losses.val for of in ended for losses in of.losses.values()], sum(of.stages_trained for of in ended)


def test_a_search_trains_each_shared_stage_once_and_so_a_fifth_fewer(tmp_path):
    report = search(train := Planted(), tmp_path / "first", trials=24)
    assert report.stages_trained == len(train.calls) == len(set(train.calls)) <= 0.8 * 24 * 5
    assert report.stages_reused == 24 * 5 - report.stages_trained
    for trial in report.study.trials:
        rates = trial.user_attrs["dropout"]
        assert trial.intermediate_values == {stop: loss_after(rates[:stop]) for stop in range(1, 6)}
    assert search(Planted(), tmp_path / "second", trials=24).stages_trained == 0


def test_an_interrupted_run_resumes_at_its_stage(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        search(first := Planted(fails_at=3), tmp_path, trials=1)
    search(second := Planted(), tmp_path, trials=1)
    assert [len(call) - 1 for call in first.calls + second.calls] == [1, 2, 3, 4, 5]


def test_a_pruner_stops_a_function_between_stages(tmp_path):
    pruner = optuna.pruners.ThresholdPruner(upper=loss_after(BEST[:1]) + 0.01)
    trials = search(train := Planted(), tmp_path, sampler="random", pruner=pruner).study.trials
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    assert len(train.calls) == sum(len(trial.intermediate_values) for trial in trials)


def real(schedule, seed, stage, start, end):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
    optimizer, inputs = torch.optim.AdamW(model.parameters()), torch.randn(16, 4)
    scheduler = dd.DropoutScheduler(model, schedule, 2, optimizer=optimizer)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if start:
        saved = torch.load(start)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        torch.set_rng_state(saved["random"])
    for _ in range(2):
        model(inputs).square().mean().backward()
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
    torch.save({name: part.state_dict() for name, part in parts.items()} | {"random": torch.get_rng_state()}, end)
    return model.eval()(inputs).square().mean().item()


def test_a_branched_run_is_the_unbroken_one_whatever_the_cache_has_lost(tmp_path):
    schedules = [dd.Schedule("s", [0.4, 0.3, rate], lr=0.1, cooldown=0.5) for rate in (0.0, 0.5, 0.7, 0.8)]
    facts, cache = {"unique_tokens": [1, 2, 3]}, StageCache(tmp_path / "cache", 1)
    alone, n_alone = trained(real, schedules, StageCache(tmp_path / "no room", 0), **facts)
    assert (len(set(alone)), n_alone) == (4, 12)
    assert trained(real, schedules[:2], cache, **facts) == (alone[:2], 4)
    for path in (cache.folder / "checkpoints").iterdir():
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert trained(real, schedules[2:3], cache, **facts) == (alone[2:3], 3)
    shutil.rmtree(cache.folder / "checkpoints")
    assert trained(real, schedules, cache, **facts) == (alone, 3)


def test_the_example_shares_the_same_stages_on_a_worker(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/own_stages.py"))
    example["train"].__globals__["STAGE_STEPS"] = 2
    cell = dd.OwnCell(example["train"], **FACTS)
    study = dd.Study(search={"leaders": 0, "trials": 4, "batch": 1})
    alone, shared = (
        dd.run_search(study, cells=[cell], workers=workers, output_dir=tmp_path / name, cache_dir=tmp_path / name / "c")
        for name, workers in [("alone", None), ("shared", 1)]
    )
    assert shared.stages_reused == alone.stages_reused > 0
    assert [of.value for of in shared.study.trials] == pytest.approx([of.value for of in alone.study.trials])


def test_a_diverged_run_ends_there(tmp_path):
    def diverge(schedule, seed, stage, start, end):
        return math.nan

    for n_trained in (1, 0):
        assert trained(diverge, [dd.Schedule("s", BEST)], StageCache(tmp_path, 1)) == ([(math.inf,) * 5], n_trained)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda schedule, seed, stage, start, end: 1.0, "must save a file or a folder as `end`"),
        (lambda schedule, seed, stage, start, end: [1.0, 2.0], "validation loss of its stage"),
        (lambda schedule, seed, stage: 1.0, r"\(schedule, seed, stage, start, end\)"),
    ],
)
def test_mistakes_are_named(tmp_path, train, message):
    with pytest.raises(dd.InputError, match=message):
        search(train, tmp_path)
