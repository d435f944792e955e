import itertools
import random
import signal
import time

import optuna
import pytest
import sqlalchemy

from dropout_decay import load_study, run, run_search, status
from dropout_decay.model.devices.layout import DeviceLimits
from dropout_decay.model.gpt.stack import Stack
from dropout_decay.search.runs import gpt_executor
from dropout_decay.search.settings import SAMPLERS
from tests.search.cluster.support import outcome, runs_finished, trials

STATUS_AFTER = {signal.SIGKILL: -signal.SIGKILL, signal.SIGTERM: 143, signal.SIGINT: 130}


def test_kills_at_random_moments_change_no_bit(start, longer, undisturbed, tmp_path):
    expected, out, rng = undisturbed, tmp_path / "out", random.Random(0)
    moments = sorted(rng.sample(range(runs_finished(status(expected)) - 24), 5))
    for moment, kill in zip(moments, [*STATUS_AFTER, signal.SIGKILL, signal.SIGKILL], strict=True):
        job = start(*longer)
        job.when(out, lambda found, least=moment: found.state == "running" and runs_finished(found) >= least)
        time.sleep(rng.uniform(0, 0.1))
        job.send_signal(kill)
        job.finish(STATUS_AFTER[kill])
        assert status(out).state == ("stopped" if kill == signal.SIGKILL else "interrupted")
    start(*longer).finish()
    assert outcome(out) == outcome(expected)
    assert trials(f"sqlite:///{out}/study.db") == trials(f"sqlite:///{expected}/study.db")
    assert [path.name for path in out.glob(".*")] == [".lock"]


@pytest.mark.parametrize(("sampler", "pruner"), [*((sampler, "none") for sampler in SAMPLERS), ("random", "median")])
def test_an_interruption_between_any_two_statements_leaves_the_same_trials(
    one_cell, tmp_path, monkeypatch, sampler, pruner
):
    study = one_cell
    search = study.search.replace(
        sampler=sampler, pruner=pruner, trials=6 if pruner == "none" else 12, batch=3, leaders=0
    )
    study = study.replace(search=search)
    monkeypatch.setattr("dropout_decay.studies.job.folder.write_page", lambda *_: None)
    run_search(study, output_dir=tmp_path / "unbroken")
    rng, writes_left, n_interruptions = random.Random(sampler), 0, 0

    def interrupt(connection, cursor, statement, *details):
        nonlocal writes_left
        writes_left -= statement.startswith(("INSERT", "UPDATE"))
        if writes_left == 0:
            writes_left = -1
            raise KeyboardInterrupt

    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", interrupt)
    try:
        for n_interruptions in itertools.count():
            writes_left = rng.randint(2, 8 + n_interruptions // 2)
            try:
                run_search(study, output_dir=tmp_path / "broken")
                break
            except KeyboardInterrupt:
                pass
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", interrupt)
    found, expected = (trials(f"sqlite:///{tmp_path / name}/study.db") for name in ("broken", "unbroken"))
    assert n_interruptions >= 10
    assert found == expected
    assert len({str(params) for _, params, *_ in next(iter(found.values()))}) == search.trials


@pytest.fixture
def steps(monkeypatch):
    """Counts training steps, and interrupts once `stop_at` have been taken."""
    step = Stack._step

    class Steps:
        taken, stop_at = 0, None

    def counted(stack):
        if Steps.taken == Steps.stop_at:
            raise KeyboardInterrupt
        Steps.taken += 1
        step(stack)

    monkeypatch.setattr(Stack, "_step", counted)
    return Steps


@pytest.mark.parametrize("cache_gib", [1, 0.0008], ids=["roomy", "room for two checkpoints"])
def test_a_run_goes_on_from_its_last_finished_stage(tiny, tmp_path, steps, cache_gib):
    caps = [200, 400, 800, 1200, 1600]
    settings = {"dropout_rates": [0.2], "seeds": [1], "stage_steps": 5, "stream_token_caps": caps, "device": "cpu"}
    expected = run(tiny, output_dir=tmp_path / "unbroken", cache_dir=tmp_path / "other", **settings).runs
    settings |= {"output_dir": tmp_path / "out", "cache_dir": tmp_path / "cache", "cache_gib": cache_gib}
    steps.taken, steps.stop_at = 0, 22
    with pytest.raises(KeyboardInterrupt):
        run(tiny, **settings)
    steps.taken, steps.stop_at = 0, None
    assert run(tiny, **settings).runs == expected
    assert steps.taken == 5
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*.safetensors")) <= cache_gib * 2**30


def test_what_is_left_of_a_request_keeps_its_threads(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("dropout_decay.model.devices.layout._THREAD_ELEMENTS", 64)
    capacity = DeviceLimits(stack_size=1, runs_in_memory=8, cores=2)
    monkeypatch.setattr("dropout_decay.search.runs.gpt_executor.measure_limits", lambda *_: capacity)
    train_runs, threads_used = gpt_executor.train_runs, []

    def one_run_at_a_time(protocol, splits, runs, *others):
        threads_used.append(others[-1])
        yield from train_runs(protocol, splits, runs[:1], *others)
        if len(runs) > 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(gpt_executor, "train_runs", one_run_at_a_time)
    settings = {"dropout_rates": [0.2], "stage_steps": 2, "device": "cpu", "output_dir": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        run(tiny, seeds=[1, 2], **settings)
    run(tiny, seeds=[1, 2], **settings)
    run(tiny, seeds=[3], **settings)
    assert threads_used == [1, 1, 2]


@pytest.fixture
def one_cell(tiny):
    study = load_study(tiny)
    return study.replace(cells=(), protocol=study.protocol.replace(stage_steps=4))


@pytest.mark.parametrize("seed", range(3))
def test_a_pruners_verdict_stands_when_batch_mates_have_finished_since(one_cell, tmp_path, monkeypatch, seed):
    study = one_cell.replace(search=one_cell.search.replace(pruner="median", sampler="random", seed=seed, leaders=0))
    run_search(study, output_dir=tmp_path / "unbroken")
    tell = optuna.Study.tell

    def tell_and_interrupt(*arguments):
        tell(*arguments)
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(optuna.Study, "tell", tell_and_interrupt)
    for calls_left in (1, 3, 6, 2):
        left = [calls_left]
        with pytest.raises(KeyboardInterrupt):
            run_search(study, output_dir=tmp_path / "broken")
    left = [-1]
    run_search(study, output_dir=tmp_path / "broken")
    assert trials(f"sqlite:///{tmp_path}/broken/study.db") == trials(f"sqlite:///{tmp_path}/unbroken/study.db")


def test_a_study_that_was_extended_in_trials_and_in_time_is_rebuilt_as_it_grew(one_cell, tmp_path, monkeypatch):
    ticks = itertools.count(step=30)
    monkeypatch.setattr("dropout_decay.search.runs.executor.Executor.clock", lambda _: next(ticks))
    for budget, n_trials in [({"trials": 6}, 6), ({"minutes": 2.1}, 12), ({"minutes": 2.1}, 12)]:
        assert run_search(one_cell, output_dir=tmp_path, **budget).studies[0].trials == n_trials
    expected = trials(f"sqlite:///{tmp_path}/study.db")
    (tmp_path / "study.db").unlink()
    assert run_search(one_cell, output_dir=tmp_path, minutes=2.1, cache_dir=tmp_path / "empty").stages_trained == 0
    assert trials(f"sqlite:///{tmp_path}/study.db") == expected
