"""A user's own sampler, pruner and callbacks."""

import json

import optuna
import pytest
from optuna import pruners, samplers

import dropout_decay as dd
from tests.studies.test_own_code import cell
from tests.studies.test_own_stages import Planted, search

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
STUDY = dd.Study(search={"leaders": 0})


def seen_in(study):
    return [(trial.params, trial.state, trial.value) for trial in study.trials]


@pytest.mark.parametrize(
    ("sampler", "pruner"),
    [
        (lambda: samplers.TPESampler(seed=1, n_startup_trials=6), pruners.HyperbandPruner),
        (lambda: samplers.CmaEsSampler(seed=1, popsize=4), pruners.NopPruner),
        (lambda: samplers.QMCSampler(seed=1), pruners.MedianPruner),
    ],
    ids=["tpe", "cmaes", "qmc"],
)
def test_a_resumed_search_has_an_unbroken_ones_trials(tmp_path, sampler, pruner):
    def run(name, train, callbacks=()):
        objects = {"sampler": sampler(), "pruner": pruner(), "callbacks": callbacks}
        return search(train, tmp_path / name, cache_dir=tmp_path / f"{name} cache", **objects).study

    unbroken, called = run("unbroken", train := Planted()), []
    with pytest.raises(KeyboardInterrupt):
        run("broken", Planted(fails_at=len(train.calls) - 1), [lambda study, trial: called.append(trial.number)])
    resumed = run("broken", Planted(), [lambda study, trial: called.append(trial.number)])
    assert seen_in(resumed) == seen_in(unbroken)
    assert called == list(range(12))
    assert len({str(trial.params) for trial in resumed.trials}) == 12


def test_a_callback_can_queue_a_trial_and_stop_the_search(tmp_path):
    wanted, sampler = {f"rate_{number}": 0.25 for number in (1, 2, 3)}, samplers.RandomSampler(seed=0)

    def queue(study, trial):
        if trial.number == 0:
            study.enqueue_trial(wanted)

    callbacks = [queue, optuna.study.MaxTrialsCallback(6, states=[optuna.trial.TrialState.COMPLETE])]
    report = dd.run_search(STUDY, cells=[cell()], sampler=sampler, callbacks=callbacks, output_dir=tmp_path)
    assert isinstance(report.study, optuna.Study) and report.study.sampler is sampler
    assert (len(report.study.trials), report.study.trials[4].params) == (8, wanted)
    assert report.study.best_trial.number == report.studies[0].winner
    assert "study" not in json.loads((tmp_path / "search.json").read_text())["studies"][0]
    with pytest.raises(dd.InputError, match="RandomSampler object there, TPESampler object now"):
        dd.run_search(STUDY, cells=[cell()], sampler=samplers.TPESampler(), output_dir=tmp_path)


def test_a_resumed_search_keeps_what_its_callbacks_asked_for(tmp_path):
    wanted = {f"rate_{number}": 0.25 for number in (1, 2, 3)}

    def queue(study, trial):
        if trial.number == 3:
            study.enqueue_trial(wanted)

    def trials(most):
        callbacks = [queue, optuna.study.MaxTrialsCallback(most, states=[optuna.trial.TrialState.COMPLETE])]
        report = dd.run_search(STUDY, cells=[cell()], sampler="random", callbacks=callbacks, output_dir=tmp_path)
        return [trial.params for trial in report.study.trials if trial.state.is_finished()]

    assert len(trials(4)) == len(trials(4)) == 4
    assert (longer := trials(8))[4] == wanted and len(longer) == 8


def test_a_grid_ends_when_it_is_exhausted(tmp_path):
    for _ in range(2):
        grid = samplers.GridSampler({f"rate_{number}": [0.1, 0.3] for number in (1, 2, 3)})
        trials = dd.run_search(STUDY, cells=[cell()], sampler=grid, output_dir=tmp_path).study.trials
        assert len({str(trial.params) for trial in trials}) == len(trials) == 8


def test_a_calibration_gives_each_cell_a_sampler_of_that_kind(tmp_path):
    cells = [cell(params, tokens) for params in (50_000, 200_000) for tokens in (20_000, 80_000)]
    sampler, names = samplers.QMCSampler(seed=0), set()
    callbacks = [lambda study, trial: names.add(study.study_name)]
    report = dd.calibrate(STUDY, cells=cells, trials=12, sampler=sampler, callbacks=callbacks, output_dir=tmp_path)
    assert names == {of.name for of in report.studies}
    assert len({id(of.study.sampler) for of in report.studies if type(of.study.sampler) is type(sampler)}) == 4


def test_the_built_in_model_takes_them_too_but_its_saved_study_needs_them_again(tiny, tmp_path):
    settings = {"output_dir": tmp_path, "trials": 2, "device": "cpu"}
    report = dd.run_search(tiny, sampler=samplers.RandomSampler(seed=0), pruner=pruners.MedianPruner(), **settings)
    assert len(report.study.trials) == 2
    with pytest.raises(dd.InputError, match="is a RandomSampler object, which a file cannot hold"):
        dd.run_search(tmp_path / "study.resolved.toml", output_dir=tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": samplers.TPESampler}, "instance of Optuna's BaseSampler"),
        ({"pruner": samplers.TPESampler()}, "instance of Optuna's BasePruner"),
        ({"pruner": "medain"}, "'none' or 'median'"),
        ({"callbacks": print}, "list of functions"),
        ({"sampler": samplers.TPESampler(), "seed": 1}, r"TPESampler\(seed=1\)"),
        ({"pruner": pruners.MedianPruner()}, "train one stage at a time"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(dd.InputError, match=message):
        dd.run_search(cells=[cell()], output_dir=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()
