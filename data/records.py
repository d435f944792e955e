"""The text column of Parquet, JSON Lines and CSV files, a row at a time."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from dropout_decay.data.corpus import Corpus
from dropout_decay.data.delimited import HeaderNotFoundError, open_delimited
from dropout_decay.data.streams import (
    MAX_ROW_CHARACTERS,
    bounded_lines,
    damaged,
    open_bytes,
    open_text,
    wrong_encoding,
)
from dropout_decay.schedules.errors import InputError

KEY_SEARCH_RECORDS = 1000


def _wanted(corpus: Corpus) -> str:
    return corpus.text_column or "text"


def _matches(names: Iterable[str], corpus: Corpus) -> list[str]:
    return [name for name in names if name.strip().casefold() == _wanted(corpus).strip().casefold()]


def _text_column(path: Path, names: Iterable[str], corpus: Corpus) -> str | None:
    matches = _matches(names, corpus)
    if len(matches) <= 1:
        return next(iter(matches), None)
    if matches.count(_wanted(corpus)) == 1:
        return _wanted(corpus)
    raise InputError(
        f"{path} has several columns that could hold the text: {', '.join(map(repr, matches))}. "
        "Give one's exact name with --text-column, or rename the others."
    )


def _no_text_column(path: Path, names: Iterable[str], corpus: Corpus) -> InputError:
    candidates = ", ".join(repr(name[:40]) for name in list(names)[:30])
    return InputError(
        f"{path} has no column called {_wanted(corpus)!r}. It has: {candidates}. "
        "Name the one that holds the documents with --text-column."
    )


def _as_text(value: object, path: Path, place: str) -> str:
    if isinstance(value, str):
        return value
    # pandas writes a missing text as NaN.
    if value is None or value != value:
        return ""
    raise InputError(
        f"{path}, {place}: expected text, but found {type(value).__name__} {str(value)[:40]}. "
        "Name a column of strings with --text-column."
    )


@contextmanager
def open_parquet(path: Path) -> Iterator[IO[bytes]]:
    with open_bytes(path) as unpacked, path.open("rb") as raw:
        # A name such as x.parquet.gzip often means only that the pages inside are compressed.
        if raw.read(4) == b"PAR1" or path.suffix.lower() in (".parquet", ".pq"):
            yield raw
            return
        # Parquet's index is at its end, and a compressed stream cannot be read backwards.
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(unpacked, copy)
            yield copy


def read_parquet(path: Path, corpus: Corpus) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    with open_parquet(path) as stream:
        try:
            # These settings read page by page. The defaults load a whole row group's column.
            file = pyarrow.parquet.ParquetFile(
                stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            column = _text_column(path, file.schema_arrow.names, corpus)
            if column is None:
                raise _no_text_column(path, file.schema_arrow.names, corpus)
            for batch in file.iter_batches(batch_size=64, columns=[column], use_threads=False):
                for value in batch.column(0).to_pylist():
                    decoded = value.decode(corpus.encoding) if isinstance(value, bytes) else value
                    yield _as_text(decoded, path, f"column {column!r}")
        except pyarrow.ArrowException as error:
            raise damaged(path, error) from error
        except UnicodeError as error:
            raise wrong_encoding(path, corpus.encoding) from error


def json_values(path: Path, encoding: str) -> Iterator[tuple[str, object]]:
    """Each record, and where it stands."""
    with open_text(path, encoding) as stream:
        for number, line in enumerate(bounded_lines(stream, path), start=1):
            line = line.lstrip("\ufeff").strip()
            if "\0" in line[:2]:
                raise wrong_encoding(path, encoding)
            is_array = line.startswith("[")
            if is_array:
                line += "\n" + stream.read(MAX_ROW_CHARACTERS)
                if stream.read(1):
                    raise InputError(
                        f"{path} is one JSON array of over {MAX_ROW_CHARACTERS:,} characters. "
                        "Save it as JSON Lines, with one record a line."
                    )
            try:
                value = json.loads(line or "null", strict=False)
            except (ValueError, RecursionError) as error:
                number += getattr(error, "lineno", 1) - 1
                raise InputError(
                    f"{path}, line {number}: not valid JSON ({getattr(error, 'msg', error)}). The file is "
                    "cut short, or does not have one record a line. Mend the line or export the file again."
                ) from error
            if is_array:
                yield from ((f"item {index}", item) for index, item in enumerate(value, start=1))
            elif value is not None:
                yield f"line {number}", value


def read_json_lines(path: Path, corpus: Corpus) -> Iterator[str]:
    # Writers leave out a key whose value is null, so one record without it proves nothing.
    other_keys: dict[str, None] = {}
    found = False
    for count, (place, record) in enumerate(json_values(path, corpus.encoding)):
        if isinstance(record, dict):
            key = _text_column(path, record, corpus)
            if key is None:
                if not found:
                    other_keys.update(dict.fromkeys(record))
                    if count >= KEY_SEARCH_RECORDS:
                        break
                continue
            record = record[key]
        found = True
        yield _as_text(record, path, place)
    if other_keys and not found:
        raise _no_text_column(path, other_keys, corpus)


def read_delimited(path: Path, corpus: Corpus) -> Iterator[str]:
    try:
        with open_delimited(path, lambda cells: bool(_matches(cells, corpus)), corpus.encoding) as table:
            index = table.header.index(_text_column(path, table.header, corpus) or "")
            for _, cells in table.rows:
                # A spreadsheet's totals row has its label in the first column, which may be the text's.
                if cells[0] != "Total" or index > 0 or len(cells) == 1:
                    yield cells[index]
    except HeaderNotFoundError as error:
        if error.first_rows:
            raise _no_text_column(path, error.likely_header, corpus) from error


RECORD_READERS: dict[str, Callable[[Path, Corpus], Iterator[str]]] = {
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json_lines,
    ".csv": read_delimited,
    ".tsv": read_delimited,
}
