import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dropout_decay.base.errors import InputError
from dropout_decay.data.readers.delimited import HeaderNotFoundError, open_delimited


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("delimited") / "table.csv"

    def run(text):
        path.write_bytes(text.encode())
        with path.open("rb") as stream, open_delimited(path, stream, lambda cells: "loss" in cells) as table:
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


@pytest.mark.parametrize(
    "text",
    [
        "id,type,body\n1,note,First.\n2,loss,Second.\n",
        "id,type\na,note\nb,loss\nc,note\n",
        "0,loss,No header at all\n1,note,Nor here\n",
        "a,loss,This row has no header above it and its last cell is plainly prose\n",
        "body\none\nloss\ntwo\n",
        'id,body\n1,"A cell of several lines\nloss\nof which one is a name"\n',
        ",body\n0,note\n1,loss\n",
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(read, text):
    with pytest.raises(HeaderNotFoundError):
        read(text)


@given(st.lists(st.text('ab ",', min_size=1).map(str.strip).filter(bool), min_size=1), st.integers(0, 1))
def test_quotes_in_an_unquoted_tsv_are_text(read, texts, column):
    rows = [["x", text][:: 1 - 2 * column] for text in ['"Opens', *texts, 'closes"']]
    assert [row for _, row in read("run\tloss\n" + "".join("\t".join(row) + "\n" for row in rows))[2]] == rows


def test_rows_that_stray_quotes_would_merge_are_refused_with_their_count(read):
    with pytest.raises(InputError, match=r"line 3: a quote opens here and takes in the next 2 rows"):
        read('run,loss\n1,a\n2,"b\n3,c\n4,d"\n5,e\n')
