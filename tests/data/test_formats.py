import bz2
import gzip
import json
import lzma
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest

from dropout_decay.data import Corpus, records, streams
from dropout_decay.data.reading import read_text
from dropout_decay.schedules.errors import InputError

FORMATS = ["txt", "parquet", "jsonl", "json", "csv", "tsv"]
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def compress(path, suffix):
    packed = path.with_name(f"{path.name}.{suffix}")
    packed.write_bytes(COMPRESSORS[suffix](path.read_bytes()))
    return packed


@pytest.mark.parametrize("name", [*(f"é [1] x/A.{suffix.upper()}" for suffix in FORMATS), "folder"])
def test_equal_documents_give_equal_tokens(name, prepare, save, documents, expected):
    assert prepare(save(name, documents, column="Text ")).fingerprint == expected


@pytest.mark.parametrize("packing", COMPRESSORS)
@pytest.mark.parametrize("suffix", ["txt", "parquet", "jsonl", "csv"])
def test_compression_changes_nothing_and_a_cut_is_refused(suffix, packing, prepare, save, documents, expected):
    path = compress(save(f"a.{suffix}", documents), packing)
    assert prepare(path).fingerprint == expected
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=rf"a\.{suffix}\.{packing}.* cut short"):
        prepare(path)


def test_parquet_named_after_its_inner_compression(prepare, save, documents, expected):
    path = save("a.parquet", documents)
    assert prepare(path.rename(path.with_suffix(".parquet.gzip"))).fingerprint == expected


@pytest.mark.parametrize("kind", [pyarrow.large_string(), pyarrow.binary(), "dictionary"])
def test_parquet_string_types(kind, tmp_path, prepare, documents, expected):
    column = pyarrow.array(documents)
    column = column.dictionary_encode() if kind == "dictionary" else column.cast(kind)
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), tmp_path / "a.parquet")
    assert prepare(tmp_path / "a.parquet").fingerprint == expected


@pytest.mark.parametrize("suffix", FORMATS)
def test_untidy_documents_change_nothing(suffix, prepare, save, documents, expected):
    untidy = [" " + unicodedata.normalize("NFD", text).replace("\n", " \r\n") + "\n\n" for text in documents]
    rows = [row for text in untidy for row in (None, text, "", " \t")]
    assert prepare(save(f"a.{suffix}", rows)).fingerprint == expected


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "csv"])
def test_another_encoding_needs_the_flag(suffix, prepare, save, documents, expected):
    path = save(f"a.{suffix}", documents)
    text = path.read_text(encoding="utf-8").replace("\\u00e9", "é")
    path.write_text(text, encoding="utf-8-sig")
    assert prepare(path).fingerprint == prepare(path, encoding="utf-8").fingerprint == expected
    for encoding in ("cp1252", "utf-16"):
        path.write_text(text, encoding=encoding)
        with pytest.raises(InputError, match=rf"a\.{suffix} is not utf-8.*--encoding"):
            prepare(path)
        assert prepare(path, encoding=encoding).fingerprint == expected
    path.write_text(text.replace("é", "e"), encoding="utf-16-le")
    with pytest.raises(InputError, match="--encoding"):
        prepare(path)


@pytest.mark.parametrize("suffix", FORMATS[1:])
def test_cut_file_is_refused_by_name(suffix, prepare, save, documents):
    path = save(f"a.{suffix}", documents)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=rf"a\.{suffix}.* cut short"):
        prepare(path)


@pytest.mark.parametrize("suffix", FORMATS[1:])
def test_other_column_names_are_offered(suffix, prepare, save, documents, expected):
    path = save(f"a.{suffix}", documents, column="Body")
    with pytest.raises(InputError, match=r"'id', 'Body'.*--text-column"):
        prepare(path)
    assert prepare(path, text_column="body").fingerprint == expected


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_column_of_numbers_is_refused(suffix, prepare, save, documents):
    with pytest.raises(InputError, match="expected text, but found int"):
        prepare(save(f"a.{suffix}", documents), text_column="id")


def test_two_text_columns_need_an_exact_name(tmp_path, prepare, documents, expected):
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(json.dumps({"Text": "other", "TEXT": text}) for text in documents))
    with pytest.raises(InputError, match=r"several columns.*'Text', 'TEXT'"):
        prepare(path)
    assert prepare(path, text_column="TEXT").fingerprint == expected


def test_json_nulls_and_half_characters(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"id": 1}\n\nnull\n{"text": NaN}\n{"text": "a \\ud83d"}\n"b"\n')
    assert "".join(read_text(path, Corpus(()))).split() == ["a", "?", "b"]


def test_totals_row_is_not_a_document(tmp_path):
    (tmp_path / "a.csv").write_text("text,words\nTotal recall,2\nTotal,2\n")
    assert "".join(read_text(tmp_path / "a.csv", Corpus(()))).strip() == "Total recall"


@pytest.mark.parametrize(("suffix", "cause"), [("jsonl", "a line of over"), ("json", "one JSON array of over")])
def test_oversized_rows_are_refused(suffix, cause, monkeypatch, prepare, save, documents):
    for module in (records, streams):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(InputError, match=cause):
        prepare(save(f"a.{suffix}", ["x" * 2000] if suffix == "jsonl" else documents))


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "raw"])
def test_wikitext_lines_become_articles(suffix, tmp_path, prepare, save, documents):
    lines = [f" {text.splitlines()[0]} \n" for text in documents]
    articles = [[lines[0]]]
    articles += [[f" = Title {n} = \n", lines[n], " = = History = = \n", lines[n + 1]] for n in range(1, 59, 2)]
    rows = [row for article in articles for line in article for row in (line, "")]
    if suffix == "raw":
        (tmp_path / "wiki.raw").write_text("".join(row or " \n" for row in rows), encoding="utf-8")
    else:
        save(f"wiki.{suffix}", rows)
    whole = prepare(save("articles.parquet", map("".join, articles)))
    assert prepare(tmp_path / f"wiki.{suffix}").fingerprint == whole.fingerprint
    assert whole.tokenizer.decode(whole.splits.train).endswith(f"= = History = =\n{lines[58].rstrip()}\n\n")


def test_one_giant_row_group_is_read_page_by_page(tmp_path):
    path = tmp_path / "a.parquet"
    table = pyarrow.table({"text": [f"{index} {'x' * 1000}" for index in range(40_000)]})
    pyarrow.parquet.write_table(table, path, compression="none", use_dictionary=False)
    before = pyarrow.total_allocated_bytes()
    text = read_text(path, Corpus(()))
    assert next(text).startswith("0 x")
    assert pyarrow.total_allocated_bytes() - before < path.stat().st_size / 4
