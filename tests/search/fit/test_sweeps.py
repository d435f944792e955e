"""Other programs' tables give the formula that our own gives."""

import optuna
import pandas as pd
import pytest

from dropout_decay import InputError, fit
from dropout_decay.schedules.formula.terms import PUBLISHED
from tests.support import PLANTED_CELLS, planted_table, strict_json

TABLE = planted_table(PUBLISHED, [PLANTED_CELLS[at] for at in (0, 2, 4)], n_runs=12, noise=0.002)
RATES = [f"p{stage}" for stage in range(1, 6)]
FORMS = [["capacity", "repetition"]]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    TABLE.to_parquet(path := tmp_path_factory.mktemp("clean") / "results.parquet")
    return pytest.approx(fit(path, path.with_suffix(".json"), forms=FORMS).fitted.coefficients, abs=1e-6)


def sizes_of(rows):
    return {name: rows[name][:5].tolist() for name in ("params", "unique_tokens", "sampled_tokens")}


def test_optunas_trials_with_a_file_for_each_cell(cli, expected):
    files, sizes = [], []
    for number, (_, rows) in enumerate(TABLE.groupby("cell")):
        study = optuna.create_study()
        for _, run in rows.groupby("run"):
            study.enqueue_trial(dict(zip(RATES, run.dropout, strict=True)))
            study.tell(
                study.ask(dict.fromkeys(RATES, optuna.distributions.FloatDistribution(0, 1))), run.val_loss.iloc[-1]
            )
        pruned = study.ask(dict.fromkeys(RATES, optuna.distributions.FloatDistribution(0, 1)))
        pruned.report(4.05, 1)
        study.tell(pruned, state=optuna.trial.TrialState.PRUNED)
        study.trials_dataframe().to_csv(name := f"study{number}.csv")
        files.append(name)
        sizes += (f"study{number}:{name}={','.join(map(str, of))}" for name, of in sizes_of(rows).items())
    command = "fit", *files, "--out", "f.json", "--terms", *FORMS[0], "--columns", f"dropout={','.join(RATES)}"
    assert "--sizes study0:params=N" in cli(*command, status=2)
    assert "names the cell 'absent'" in cli(*command, "--sizes", *sizes, "absent:params=1", status=2)
    report = strict_json(cli(*command, "--sizes", *sizes, "--json"))
    assert report["fitted"]["coefficients"] == expected
    assert "study0.csv: left out the rows of runs that did not finish (1 pruned)." in report["notes"]


@pytest.fixture
def export(tmp_path):
    rows = [
        {"Name": f"sweep-{cell}-{run}", "State": "finished", "Notes": "-", "n_params": of.params.iloc[0]}
        | {"rates": str(of.dropout.tolist()), "Sampled Tokens": str(of.sampled_tokens.tolist())}
        | {"eval/loss": of.val_loss.iloc[-1], "train/loss": 1.0}
        for (cell, run), of in TABLE.groupby(["cell", "run"])
    ]
    crashed = rows[0] | {"Name": "crashed", "State": "crashed", "eval/loss": 4.01}
    pd.DataFrame([*rows, crashed]).to_csv(tmp_path / "wandb_export.csv", index=False, quoting=1)
    return tmp_path / "wandb_export.csv"


COLUMNS = {"val_loss": "eval/loss", "dropout": "rates", "params": "n_params"}
SIZES = {"unique_tokens": sizes_of(TABLE)["unique_tokens"]}


def test_a_weights_and_biases_export_with_its_cells_told_by_their_sizes(export, expected):
    report = fit(export, export.with_suffix(".json"), forms=FORMS, columns=COLUMNS, sizes=SIZES)
    assert (report.fitted.coefficients, report.n_cells) == (expected, 3)


@pytest.mark.parametrize(
    ("columns", "sizes", "message"),
    [
        ({}, SIZES, "give those with --columns"),
        (COLUMNS | {"dropout": "ratez"}, SIZES, "Did you mean 'rates'"),
        (COLUMNS | {"loss": "x"}, SIZES, "does not take 'loss'"),
        (COLUMNS, {"unique_tokens": [1, 2]}, "the run has 5 stages"),
        (COLUMNS, SIZES | {"params": 5}, "has its own params"),
        (["val_loss"], SIZES, "write NAME=VALUE"),
    ],
)
def test_mistakes_are_named(export, columns, sizes, message):
    with pytest.raises(InputError, match=message):
        fit(export, export.with_suffix(".json"), columns=columns, sizes=sizes)
