import gzip

import pandas as pd
import pytest

from dropout_decay import InputError
from dropout_decay.data.readers.labelled import Example, given_examples, read_examples

EXPECTED = [Example("Café, au lait", "1"), Example('Say "no"\nagain', "0"), Example("unlabelled", "")]
FRAME = pd.DataFrame({"id": [7, 8, 9], "text": [of.text for of in EXPECTED], "label": [1, 0, None]})
SAVED = {
    "plain.csv": FRAME.to_csv().encode(),
    "excel.CSV": ("Examples;;\n\n" + FRAME.to_csv(sep=";", index=False)).replace("\n", "\r\n").encode("utf-8-sig"),
    "capitals.tsv": FRAME.rename(columns=str.title).to_csv(sep="\t").encode(),
    "packed.jsonl.gz": gzip.compress(FRAME.to_json(orient="records", lines=True).encode()),
    "array.json": FRAME.to_json(orient="records", indent=2).replace(',\n    "label":null', "").encode(),
    "table.parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_same_examples(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read_examples(tmp_path / name) == EXPECTED
    assert [of.group for of in read_examples(tmp_path / name, group_column="id")] == ["7", "8", "9"]
    with pytest.raises(InputError, match=r"no column called 'class'. It has: .*'[Ll]abel'.*--label-column"):
        read_examples(tmp_path / name, label_column="class")


def test_a_label_has_one_spelling():
    labels = [True, "TRUE", " true ", 1, 1.0, "1.0", "1.05", "Not  Sure", float("nan"), None, pd.NA]
    expected = ["true"] * 3 + ["1"] * 3 + ["1.05", "not sure", "", "", ""]
    assert [of.label for of in given_examples(("a", label) for label in labels)] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"one\ntwo", "not a table of examples"),
        ("a.csv", b"", "no column called 'text'"),
        ("a.csv", b"text,label,label\na,b,c", "several columns called 'label'"),
        ("a.csv", b"text,label\nwell, then,yes", "line 2"),
        ("a.csv", b"text,label\ncaf\xe9 noir,yes", "--encoding"),
        ("a.jsonl", b'{"text": "a", "label": ["x", "y"]}', "line 1: expected one label"),
        ("a.jsonl", b'{"text": 5, "label": "x"}', "line 1: expected text"),
        ("a.jsonl", b'"just text"', "line 1: expected a record"),
        ("a.parquet", SAVED["table.parquet"][:200], "cut short"),
    ],
    ids=range(9),
)
def test_a_bad_file_names_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_examples(tmp_path / name)
