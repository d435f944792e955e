import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dropout_decay import run
from dropout_decay.model.gpt.stack import Stack

BRANCHES = {"a": [0.3, 0.2, 0.1], "b": [0.3, 0.2, 0.0], "c": [0.3, 0.1, 0.1], "d": [0.1, 0.1, 0.1]}


@pytest.fixture
def train(tiny, tmp_path):
    """Each call has an output folder of its own, so that only the cache can be reused."""
    numbers = itertools.count()

    def call(schedules, cache="cache", **flags):
        places = {"output_dir": tmp_path / f"out{next(numbers)}", "cache_dir": tmp_path / cache}
        return run(tiny, schedules=schedules, **{"seeds": [1], "stage_steps": 5, "device": "cpu"} | places | flags)

    return call


def counts(report):
    return report.stages_trained, report.stages_reused


def only(*names):
    return {name: BRANCHES[name] for name in names}


@pytest.mark.parametrize("cache_gib", [1, 0])
def test_common_beginnings_train_once_and_equal_runs_from_scratch(train, monkeypatch, cache_gib):
    from_scratch = [train(only(name), cache=name).runs[0] for name in BRANCHES]
    step, member_steps = Stack._step, []
    monkeypatch.setattr(Stack, "_step", lambda stack: (member_steps.append(len(stack.seeds)), step(stack)))
    together = train(BRANCHES, cache_gib=cache_gib)
    assert counts(together) == (9, 3)
    assert sum(member_steps) == 9 * 5
    assert together.runs == from_scratch


def test_a_later_job_branches_from_a_checkpoint_and_never_repeats_a_run(train):
    train(only("a"))
    branched = train(only("b", "c"))
    assert counts(branched) == (3, 3)
    assert branched.runs == train(only("b", "c"), cache="empty").runs
    assert counts(train(only("a", "b", "c"))) == (0, 9)


def test_other_knobs_share_the_stages_before_they_differ(train):
    train(only("a"))
    cooled = {"cooled": {"dropout": BRANCHES["a"], "cooldown": 0.2}}
    report = train(cooled | {"decayed": {"dropout": BRANCHES["a"], "weight_decay": [0.1, 0.9, 0.1]}})
    assert counts(report) == (3, 3)
    assert report.runs[0] == train(cooled, cache="empty").runs[0]
    assert len({of.val_loss for of in (*report.runs, *train(only("a")).runs)}) == 3


def test_nothing_else_is_mistaken_for_the_same_run(train, workspace):
    train(only("a"), precision="float32")
    for change in ({"seeds": [2]}, {"lr": 0.02}, {"precision": "bfloat16"}, {"corpus": workspace / "third.txt"}):
        assert counts(train(only("a"), **{"precision": "float32"} | change)) == (3, 0)
    assert counts(train({"a": {"dropout": BRANCHES["a"], "ramp": 1}}, precision="float32")) == (3, 0)


def test_the_budget_evicts_checkpoints_but_never_results(train, tmp_path):
    train(only("a"))
    size = max(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    for seed in range(2, 6):
        train(only("a"), seeds=[seed], cache_gib=4.5 * size / 2**30)
        assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) <= 4.5 * size
    assert counts(train(only("a"), seeds=[1, 2, 3, 4, 5])) == (0, 15)
    assert counts(train(only("b"), seeds=[5])) == (1, 2)
    assert counts(train(only("b"), seeds=[1])) == (3, 0)


@pytest.mark.parametrize("pattern", ["*.safetensors", "losses/*/*.json"])
def test_a_cut_file_is_trained_again(train, tmp_path, pattern):
    train(only("a"))
    for path in (tmp_path / "cache").rglob(pattern):
        path.write_bytes(path.read_bytes()[:-10])
    again = train(only("b"))
    assert counts(again) == (3, 0)
    assert again.runs == train(only("b"), cache="empty").runs


def test_a_cache_that_cannot_be_written_fails_no_job(train, tmp_path, capsys):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/stages").write_text("in the way")
    assert counts(train(only("a", "b"))) == (4, 2)
    assert capsys.readouterr().err.count("Cannot write") == 1


PATHS = st.lists(st.tuples(*[st.sampled_from([0.0, 0.2])] * 3), min_size=1, max_size=5, unique=True)


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(PATHS, PATHS)
def test_each_distinct_beginning_is_trained_exactly_once(train, tmp_path_factory, first, second):
    cache = tmp_path_factory.mktemp("cache")
    reports = [train({str(path): path for path in paths}, cache, stage_steps=1) for paths in (first, second)]
    beginnings = {path[:length] for path in first + second for length in (1, 2, 3)}
    assert sum(report.stages_trained for report in reports) == len(beginnings)


def test_a_request_too_large_to_branch_in_memory_is_taken_in_parts(train, monkeypatch):
    expected = train(BRANCHES | {"twin": BRANCHES["a"]}, cache="roomy")
    monkeypatch.setattr("dropout_decay.search.runs.gpt_executor._HOST_MEMORY_SHARE", 0)
    cramped = train(BRANCHES | {"twin": BRANCHES["a"]})
    assert (cramped.runs, counts(cramped)) == (expected.runs, (9, 6))
