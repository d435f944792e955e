"""Users' own models, families and terms."""

import math
import random
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import dropout_decay as dd
from dropout_decay.base.code_fingerprint import code_fingerprint
from dropout_decay.schedules.families import OWN_FAMILIES
from dropout_decay.schedules.formula.terms import PUBLISHED, TERMS
from tests.support import made_up_text, planted_table, strict_json

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
PLANTED = PUBLISHED.replace(coefficients={"capacity": 0.2, "repetition": 0.15, "intercept": -0.1})


@pytest.fixture(autouse=True)
def nothing_stays_registered(monkeypatch):
    terms = dict(TERMS)
    monkeypatch.setattr("dropout_decay.studies.config.plugins.loaded_plugins", [])
    yield
    OWN_FAMILIES.clear()
    TERMS.clear()
    TERMS.update(terms)


def quadratic(schedule, seed, best):
    excess = sum((rate - wanted) ** 2 for rate, wanted in zip(schedule.dropout, best, strict=True))
    return [5, 4, 3 + excess + random.Random(str([schedule.dropout, seed])).gauss(0, 1e-4)]


def cell(params=100_000, tokens=50_000, train=None, corpus="mine", **facts):
    facts |= {"model": f"net <{params}>", "corpus": corpus, "params": params}
    facts |= {"unique_tokens": [2000, 8000, 32_000], "stage_tokens": [tokens, tokens, 2 * tokens]}
    best = PLANTED.rates(dd.OwnCell(lambda *_: None, **facts).stages)
    return dd.OwnCell(train or partial(quadratic, best=best), **facts)


def test_a_calibration_finds_the_formula_planted_in_a_function(tmp_path):
    cells = [cell(params, tokens, text=made_up_text(0)) for params in (50_000, 200_000) for tokens in (20_000, 80_000)]
    held_out = [
        cell(90_000, corpus="new", text=made_up_text(1)),
        cell(corpus="same", text=made_up_text(0)),
        cell(corpus="?"),
    ]
    report = dd.calibrate(cells=cells, holdout_cells=held_out, trials=16, output_dir=tmp_path)
    stages = held_out[0].stages
    assert report.fit.fitted.rates(stages) == pytest.approx(PLANTED.rates(stages), abs=0.03)
    assert [of.novelty.corpus_is_new for of in report.cells] == [True, False, None]
    assert report.comparisons[0].verdict == "better"
    assert any('Return a "claim" loss' in note for note in report.notes)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "net &lt;90000&gt;" in page and "but the validation data is that on which rates were chosen" in page
    assert dd.fit(tmp_path / "results.csv", tmp_path / "again.json").fitted == report.fit.fitted
    assert pd.read_parquet(tmp_path / "results.parquet").sampled_tokens[:3].tolist() == [20_000, 40_000, 80_000]
    again = dd.holdout(tmp_path, cells=held_out, output_dir=tmp_path)
    assert ([of.gain for of in again.comparisons], again.stages_trained) == ([of.gain for of in report.comparisons], 0)


def test_the_example_trains_a_real_model_from_search_to_report(tmp_path, monkeypatch, capsys, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "own_model.py"), run_name="__main__")
    assert "best_static" in capsys.readouterr().out
    results = dd.load_results(tmp_path / "outputs/own-model")
    assert results.comparisons.is_holdout.all() and np.isfinite(results.comparisons.gain).all()
    assert "own_model.py" in (tmp_path / "outputs/own-model/report.html").read_text(encoding="utf-8")


def test_a_function_that_raises_keeps_its_own_error_and_its_finished_runs(tmp_path):
    calls = []

    def train(schedule, seed):
        calls.append(schedule.name)
        if len(calls) == 3:
            raise FileNotFoundError(2, "no such file", "elsewhere.txt")
        return torch.tensor([3.0, 2.0, math.nan if len(calls) == 2 else sum(schedule.dropout)])

    study, cells = dd.Study(search={"trials": 4, "leaders": 0}), [cell(train=train, version="1")]
    with pytest.raises(FileNotFoundError):
        dd.run_search(study, cells=cells, output_dir=tmp_path)
    assert "elsewhere.txt" in dd.status(tmp_path).failures[0].cause
    dd.run_search(study, cells=cells, output_dir=tmp_path)
    assert calls == ["trial_0", "trial_1", "trial_2", "trial_2", "trial_3"]
    assert dd.status(tmp_path).cells[0].runs_diverged == 1


def test_an_edited_function_never_gets_the_old_results(tmp_path):
    dd.run_search(cells=[cell(train=lambda schedule, seed: [3, 2, 1])], trials=1, output_dir=tmp_path)
    with pytest.raises(dd.InputError, match=r"cell #1 version: train's hash \w+ there, train's hash \w+ now"):
        dd.run_search(cells=[cell(train=lambda schedule, seed: [3, 2, 0])], trials=1, output_dir=tmp_path)


def with_a_gru(schedule, seed):
    dd.DropoutScheduler(torch.nn.GRU(2, 2, 2), schedule, 1)
    return [3, 2, 1]


def with_a_transformer(schedule, seed):
    dd.DropoutScheduler(torch.nn.TransformerEncoderLayer(2, 1, 2), schedule, 1)
    return [3, 2, 1]


def with_a_library(schedule, seed):
    import peft

    return dd.DropoutScheduler(peft.AutoPeftModel.from_pretrained("mine"), schedule, 1)


@pytest.mark.parametrize(("train", "is_new"), [(with_a_gru, False), (with_a_transformer, True), (with_a_library, True)])
def test_only_a_function_that_may_get_added_sites_loses_the_first_releases_results(train, is_new):
    facts = {"model": "net", "corpus": "mine", "params": 10, "unique_tokens": [1, 2, 3], "stage_tokens": 4}
    key_in_the_release = "117e9329e37180fac6a2e04ad55ebc56693d961a3a5619087ed36b05d70c54cf"
    assert (dd.OwnCell(train, version="1", **facts).key != key_in_the_release) == is_new


LOGGED = []


def logging_train(schedule, seed):
    LOGGED.append(schedule.name)
    return [3, 2, 1]


def test_a_function_that_appends_to_a_global_list_keeps_its_results(tmp_path):
    for _ in range(2):
        dd.run_search(dd.Study(search={"leaders": 0}), cells=[cell(train=logging_train)], trials=2, output_dir=tmp_path)
    assert LOGGED == ["trial_0", "trial_1"]


SCRIPT = """
import dataclasses, functools, logging, sys, time, types, numpy, pandas, pydantic, torch
lazy import own_package.inner
RATE, CONFIG, TOKENS, ARRAY, start = 0.1, {"width": 8}, torch.arange(5), numpy.ones(3), time.time()
SPACE, ACT, TYPE, LOG = types.SimpleNamespace(offset=11), torch.nn.functional.gelu, torch.float32, logging.getLogger()
DATA, FRAME = torch.utils.data.TensorDataset(torch.eye(12)), pandas.DataFrame({"a": [13], "b": ["text"]})
LAYERS, ONE, TWO = torch.nn.Sequential(torch.nn.Dropout(0.14)), [1], [2]
@dataclasses.dataclass(slots=True)
class Options:
    depth: int = 2
class Settings(pydantic.BaseModel):
    heads: int = 15
class Net(torch.nn.Module):
    _LR = 16
    def forward(self, x): return super().forward(x + 1)
    @classmethod
    def build(cls): return 17
    @functools.cached_property
    def size(self): return 18
def scaled(factor):
    return lambda function: functools.wraps(function)(lambda x: factor * function(x))
@scaled(19)
@functools.cache
def helper(x): return helper(x - 1) * RATE
def make(scale):
    def train(schedule, seed, options, extra=7):
        from own_package.late import stay
        class Local:
            size: int = 23
        print(slice(1).start, own_package.inner.go(), stay(), LOG, sys.stderr, unbound)
        print(PICK, SPACE, ACT, TYPE, DATA, FRAME)
        return [helper(n) for n in (Net, CONFIG, TOKENS, ARRAY, scale, Settings, LAYERS)]
    return train
    unbound = 0
PICK = [ONE, ONE, TWO]
train = functools.partial(make(30), options=Options(depth=4))
"""
FILES = {
    "script.py": SCRIPT,
    "own_package/inner.py": "def go(): return 21",
    "own_package/late.py": "def stay(): return 22",
}
EDITS = [
    *[("0.1,", "0.2,"), ('": 8', '": 9'), ("(5)", "(6)"), ("ones", "zeros"), ("x + 1", "x + 2"), ("x - 1", "x // 1")],
    *[("=7", "=6"), ("(30)", "(31)"), ("=4", "=5"), ("gelu", "relu"), ("float32", "bfloat16"), ('"text"', '"next"')],
    *[(str(number), "99") for number in (11, 12, 13, 14, 15, 16, 17, 18, 19, 21, 22, 23)],
    ("[ONE, ONE,", "[TWO, ONE,"),
]


@pytest.mark.parametrize(
    ("old", "new"), [*EDITS, ("RATE, C", "# a remark" + "\n" * 300 + "RATE, C")], ids=lambda of: of[:11]
)
def test_the_fingerprint_follows_what_a_function_reaches_but_not_its_comments(tmp_path, monkeypatch, old, new):
    def fingerprint(folder, *edit):
        (folder / "own_package").mkdir(parents=True)
        for name, text in FILES.items():
            (folder / name).write_text(text.replace(*edit))
        monkeypatch.syspath_prepend(folder)
        try:
            return code_fingerprint(runpy.run_path(str(folder / "script.py"))["train"])
        finally:
            sys.path.remove(str(folder))
            for name in [name for name in sys.modules if name.startswith("own_package")]:
                del sys.modules[name]

    assert (fingerprint(tmp_path / "a", old, new) == fingerprint(tmp_path / "b", "", "")) == ("remark" in new)


def test_the_fingerprint_is_the_same_in_another_process_and_after_a_lazy_import(tmp_path):
    (tmp_path / "own_package").mkdir()
    ending = "from dropout_decay.base.code_fingerprint import code_fingerprint as of\nprint(of(train))\n"
    for name, text in (FILES | {"script.py": SCRIPT + ending + "own_package.inner.go()\n" + ending}).items():
        (tmp_path / name).write_text(text)
    first, second = (subprocess.check_output([sys.executable, tmp_path / "script.py"]).split() for _ in range(2))
    assert first == second == [first[0]] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cells": []}, "at least one cell"),
        ({"cells": [print]}, "list of OwnCell"),
        ({"cells": [cell(), cell()]}, "are the same"),
        ({"cells": [cell()], "device": "cpu"}, "device only places workers"),
        ({"cells": [cell()], "lr": 0.1}, "lr is a setting"),
        ({"cells": [cell()], "study": dd.Study(search={"pruner": "median"})}, "pruner"),
        *[
            ({"cells": [cell(train=lambda schedule, seed, wrong=wrong: wrong)]}, "each of 3 stages")
            for wrong in (None, 2.5, [], [1, 2], ["a"] * 3, {"val": [1, 2, 3], "test": 1})
        ],
    ],
)
def test_mistakes_with_own_cells_are_named(tmp_path, arguments, message):
    with pytest.raises(dd.InputError, match=message):
        dd.run_search(output_dir=tmp_path, **arguments)


def test_a_plugin_gives_commands_a_family_and_a_term(cli, workspace, tiny, tmp_path):
    study, plugin = workspace / "cosine.toml", ["--plugin", EXAMPLES / "own_family.py"]
    own = '[fit]\nforms = [["capacity", "first_stage"]]\n[search]\nfamily = "cosine"\noptions = { highest = 0.6 }'
    study.write_text(tiny.read_text().replace("[search]", own))
    assert "give its file as --plugin" in cli("search", study, status=2)
    found = strict_json(cli("search", study, *plugin, "--batch-size", 1, "--output-dir", "out", "--json"))["studies"][0]
    first, last = found["params"]["first"], found["params"]["last"]
    assert found["schedule"]["dropout"] == pytest.approx([first, (first + last) / 2, last], abs=1e-6)

    planted = PUBLISHED.replace(coefficients={"capacity": 0.1, "first_stage": 0.2, "intercept": 0.1})
    planted_table(planted, noise=0.001).to_parquet("planted.parquet")
    cli("fit", "planted.parquet", "--out", "own.json", "--terms", "capacity", "first_stage", *plugin)
    assert dd.load_formula("own.json").formula.coefficients == pytest.approx(planted.coefficients, abs=0.02)
    assert "[first stage]" in cli("schedule", "own.json", *plugin)
    dd.register_term("first_stage", lambda stage: stage.number <= 2)
    assert "not what it was when this formula was frozen" in cli("schedule", "own.json", status=2)
    del TERMS["first_stage"]
    assert "unknown term 'first_stage'" in cli("schedule", "own.json", status=2)


def test_a_faulty_family_or_term_is_refused_before_training(tiny, tmp_path):
    class Short(dd.Family):
        name = "short"

        def ranges(self, stages):
            return {"rate": dd.Range(0, 0.5)}

        def rates(self, values, stages):
            return [values["rate"]]

    dd.register_family(Short)
    study = dd.load_study(tiny)
    with pytest.raises(dd.InputError, match="short at its low ends: give a value for each of 3 stages"):
        dd.run_search(study.replace(search={"family": "short"}), output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    Short.name = "anchors"
    with pytest.raises(dd.InputError, match="no built-in family has"):
        dd.register_family(Short)
    with pytest.raises(dd.InputError, match="name of its own"):
        dd.register_term("capacity", print)
