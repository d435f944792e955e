import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dropout_decay.data.delimited import HeaderNotFoundError, open_delimited
from dropout_decay.schedules.errors import InputError


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("delimited") / "table.csv"

    def run(text):
        path.write_bytes(text.encode())
        with open_delimited(path, lambda cells: "loss" in cells) as table:
            return table.header, table.separator, list(table.rows)

    return run


def test_titles_empty_rows_and_line_numbers(read):
    text = '\ufeffA "title, of sorts\r\n\r\nrun ; loss;\r\n"a\r\nb";1,5;\r\n;;\r\n\r\nc; 2\r\n'
    assert read(text) == (["run", "loss", ""], ";", [(4, ["a\nb", "1,5", ""]), (8, ["c", "2", ""])])


def test_a_lone_column_is_never_split(read):
    assert read('loss\n1,5\n"a;b"\n')[2] == [(2, ["1,5"]), (3, ["a;b"])]


def test_a_repeated_header_is_not_a_row(read):
    assert read("run,loss\na,1\nrun,loss\nb,2\n")[2] == [(2, ["a", "1"]), (4, ["b", "2"])]


@pytest.mark.parametrize("row", ["b", "b,1,5", 'b,"1', '"b"c,1'])
def test_a_broken_row_is_refused_with_its_line(read, row):
    with pytest.raises(InputError, match=r"table\.csv, line 3"):
        read(f"run,loss\na,1\n{row}")


def test_a_code_fence_is_named(read):
    with pytest.raises(InputError, match="code fence"):
        read("```csv\nloss\n1\n```\n")


def test_a_missing_header_carries_the_first_rows(read):
    with pytest.raises(HeaderNotFoundError) as raised:
        read("Title\n\nrun\tlos\na\t1\n")
    assert raised.value.first_rows == [["Title"], ["run", "los"], ["a", "1"]]
    assert raised.value.likely_header == ["run", "los"]


cells = st.text('ab é,;\t"\n').map(lambda text: "x" + text)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.lists(cells, min_size=2, max_size=2)), st.sampled_from(",;\t"))
def test_reads_back_what_the_csv_module_writes(read, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["run", "loss"], *rows])
    _, found, numbered = read(text.getvalue())
    assert (found, [row for _, row in numbered]) == (separator, rows)
