import gzip

import pandas as pd
import pytest

from dropout_decay import InputError
from dropout_decay.schedules.formula.terms import PUBLISHED
from dropout_decay.search.fit.tables import REQUIRED, read_results
from tests.support import PLANTED_CELLS, planted_table

TABLE = planted_table(PUBLISHED, PLANTED_CELLS[:2], n_runs=2).round(4)
CSV = TABLE.to_csv(index=False)


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        "Results of March\n\n" + CSV + ",,,,,,,,\n\n",
        TABLE.to_csv(index=False, sep=";", decimal=","),
        TABLE.to_csv(sep="\t"),
        TABLE.rename(columns=lambda name: name.replace("_", " ").title()).to_csv(index=False),
        TABLE.assign(params=TABLE.params.map("{:,}".format)).to_csv(index=False),
        TABLE.assign(unique_tokens=TABLE.unique_tokens.map("{:,}".format).str.replace(",", ".")).to_csv(sep=";"),
        TABLE.assign(dropout=TABLE.dropout.map("{:.2%}".format)).to_csv(index=False),
        CSV.replace("\n", "\n,-,-,-,-,tokens,tokens,-,nats\n", 1),
        CSV.replace("planted/0,1,", "planted/0,1.0,", 1),
        CSV + "Total,,,,,,,1.5,90\n",
    ],
    ids=range(12),
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    TABLE.to_parquet(tmp_path / "clean.parquet")
    (tmp_path / "saved.csv.gz").write_bytes(gzip.compress(text.encode()))
    clean, saved = (read_results(tmp_path / name) for name in ("clean.parquet", "saved.csv.gz"))
    pd.testing.assert_frame_equal(*(frame[list(REQUIRED)].reset_index(drop=True) for frame in (clean, saved)))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.drop(columns="val_loss"), "no column val_loss"),
        (TABLE.assign(dropout=TABLE.dropout + 1), "line 2: dropout must be at least 0 and below 1"),
        (TABLE.assign(params="many"), "line 2: params is 'many', not a number"),
        (TABLE.assign(stage=TABLE.stage - 1), "stage must be a whole number from 1"),
        (TABLE.assign(ramp=2), "line 2: ramp must be from -1 to 1"),
        (TABLE.assign(varies_other_knobs=2), "varies_other_knobs must be True or False"),
        (TABLE.assign(role="holdout"), "line 2: role must be one of run, search"),
        (TABLE.assign(format_version=2), "format version 2"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, table, message):
    table.to_csv(tmp_path / "results.csv", index=False)
    with pytest.raises(InputError, match=message):
        read_results(tmp_path / "results.csv")


def test_a_cut_parquet_file_is_named(tmp_path):
    (tmp_path / "cut.parquet").write_bytes(TABLE.to_parquet()[:-100])
    with pytest.raises(InputError, match=r"cut\.parquet is cut short"):
        read_results(tmp_path / "cut.parquet")


def test_optional_columns_are_read_as_numbers(tmp_path):
    table = TABLE[:3].assign(difficulty=2.125, ramp=[0.5, None, -1], varies_other_knobs=["TRUE", "False", ""])
    table.to_csv(tmp_path / "results.csv", sep=";", decimal=",")
    read = read_results(tmp_path / "results.csv")[["difficulty", "ramp", "varies_other_knobs"]]
    assert read.fillna(0).to_numpy().tolist() == [[2.125, 0.5, 1], [2.125, 0, 0], [2.125, -1, 0]]
