import bz2
import gzip
import json
import lzma
import unicodedata

import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from dropout_decay.base.errors import InputError
from dropout_decay.data import Corpus
from dropout_decay.data.readers import records, streams
from dropout_decay.data.readers.documents import DocumentReader, Part
from dropout_decay.data.tokens.pieces import keyed_pieces

FORMATS = ["txt", "parquet", "arrow", "feather", "jsonl", "json", "csv", "tsv"]
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def read(path):
    return DocumentReader(Corpus(())).read(Part(path))


def compress(path, suffix):
    packed = path.with_name(f"{path.name}.{suffix}")
    packed.write_bytes(COMPRESSORS[suffix](path.read_bytes()))
    return packed


@pytest.mark.parametrize("name", [*(f"é [1] x/A.{suffix.upper()}" for suffix in FORMATS), "folder"])
def test_equal_documents_give_equal_tokens(name, prepare, save, documents, expected):
    assert prepare(save(name, documents, column="Text ")).fingerprint == expected


@pytest.mark.parametrize("packing", COMPRESSORS)
@pytest.mark.parametrize("suffix", ["txt", "parquet", "arrow", "jsonl", "csv"])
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
    assert [content for _, content, _ in keyed_pieces(read(path))] == ["a ?\n\n", "b\n\n"]


def test_totals_row_is_not_a_document(tmp_path):
    (tmp_path / "a.csv").write_text("text,words\nTotal,1\nTotal recall,2\nTotal,3\n")
    assert list(read(tmp_path / "a.csv")) == ["Total", "Total recall"]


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
    whole = prepare(save("articles.parquet", map("".join, articles)), keep_order=True)
    assert prepare(tmp_path / f"wiki.{suffix}", keep_order=True).fingerprint == whole.fingerprint
    assert whole.tokenizer.decode(whole.splits.train).endswith(f"= = History = =\n{lines[58].rstrip()}\n\n")


def test_one_giant_row_group_is_read_page_by_page(tmp_path):
    path = tmp_path / "a.parquet"
    table = pyarrow.table({"text": [f"{index} {'x' * 1000}" for index in range(40_000)]})
    pyarrow.parquet.write_table(table, path, compression="none", use_dictionary=False)
    before = pyarrow.total_allocated_bytes()
    text = read(path)
    assert next(text).startswith("0 x")
    assert pyarrow.total_allocated_bytes() - before < path.stat().st_size / 4


def test_zstd_with_a_long_window(prepare, save, documents, expected):
    path = save("a.jsonl", documents)
    parameters = zstandard.ZstdCompressionParameters(window_log=31)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    path.with_suffix(".jsonl.zst").write_bytes(packer.compress(path.read_bytes()) + packer.flush())
    assert prepare(path.with_suffix(".jsonl.zst")).fingerprint == expected


@pytest.mark.parametrize("column", [None, "content"])
@pytest.mark.parametrize("is_text", [lambda n: n % 4 == 0, lambda n: n < 15, lambda n: n >= 45])
def test_records_that_keep_their_text_under_another_key_are_refused(tmp_path, prepare, documents, column, is_text):
    rows = [{"id": f"r{n}", "text" if is_text(n) else "content": text} for n, text in enumerate(documents)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    counts = "45 have 'content'.* 15 have 'text'" if column else "15 have 'text'.* 45 have 'content'"
    with pytest.raises(InputError, match=f"of 60 rows read, {counts}"):
        prepare(tmp_path / "a.jsonl", text_column=column)


def test_a_table_whose_text_is_in_two_columns_is_refused(tmp_path, prepare, documents):
    rows = [{"text": None if n % 4 else text, "content": text if n % 4 else None} for n, text in enumerate(documents)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"15 have 'text'.* 45 have 'content'"):
        prepare(tmp_path / "a.parquet")


def test_records_whose_null_text_was_left_out_are_counted(tmp_path, prepare, documents, expected):
    rows = [{"id": f"r{n}", "text": text} for n, text in enumerate(documents)] + [{"id": "r60"}, {"id": "r61"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    corpus = prepare(tmp_path / "a.jsonl")
    assert (corpus.fingerprint, corpus.notes[-1]) == (expected, "Skipped 2 row(s) without text.")


def test_stray_quotes_in_a_tsv_merge_no_rows(tmp_path, prepare, save, documents):
    rows = [" ".join(text.replace('"', "").split()) for text in documents]
    rows[10], rows[40] = f'"{rows[10]}', f'{rows[40]}"'
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"r{n}\t{text}\n" for n, text in enumerate(rows)))
    assert prepare(tmp_path / "a.tsv").fingerprint == prepare(save("a.jsonl", rows)).fingerprint
    (tmp_path / "lone.tsv").write_text("\n".join(["text", *rows]))
    with pytest.raises(InputError, match=r"1 quote\(s\) that close on a later line, among 29 rows"):
        prepare(tmp_path / "lone.tsv")


def test_cells_that_say_text_are_not_the_header(tmp_path, prepare, documents, expected):
    pd.DataFrame({"type": ["note", "text"] * 30, "body": documents}).to_csv(tmp_path / "a.csv", index_label="id")
    with pytest.raises(InputError, match="It has: 'id', 'type', 'body'"):
        prepare(tmp_path / "a.csv")
    assert prepare(tmp_path / "a.csv", text_column="body").fingerprint == expected
