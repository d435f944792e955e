"""The rows of Parquet, Arrow, JSON and CSV files, and finding a column among them by its name."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

lazy import pyarrow
lazy import pyarrow.ipc
lazy import pyarrow.parquet

from dropout_decay.base.errors import InputError
from dropout_decay.data.readers.delimited import Delimited, HeaderNotFoundError, open_delimited
from dropout_decay.data.readers.streams import (
    MAX_ROW_CHARACTERS,
    as_text,
    bounded_lines,
    damaged,
    format_suffix,
    is_compressed,
    open_bytes,
    wrong_encoding,
)

PARQUET = (".parquet", ".pq")
ARROW = (".arrow", ".feather", ".ipc")
JSON_LINES = (".jsonl", ".ndjson")
JSON = (*JSON_LINES, ".json")
DELIMITED = (".csv", ".tsv")
TABLES = (*PARQUET, *ARROW, *JSON, *DELIMITED)
_BATCH_ROWS = 256

Wanted = Mapping[str, str]
"""The name of each column that is needed, by the flag that can change it."""


def matching(names: Iterable[str], wanted: str) -> list[str]:
    return [name for name in names if name.strip().casefold() == wanted.strip().casefold()]


def find_column(source: object, names: Iterable[str], flag: str, wanted: str) -> str:
    """The source's own spelling of a column."""
    listed = list(names)
    matches = matching(listed, wanted)
    if not matches:
        has = ", ".join(repr(name[:40]) for name in listed[:30]) or "none"
        raise InputError(f"{source} has no column called {wanted!r}. It has: {has}. Name the right one with {flag}.")
    if len(matches) > 1 and matches.count(wanted) != 1:
        raise InputError(
            f"{source} has several columns called {wanted!r}: {', '.join(map(repr, matches))}. "
            f"Give one's exact name with {flag}, or rename the others."
        )
    return wanted if wanted in matches else matches[0]


def _find_columns(path: Path, names: list[str], wanted: Wanted) -> list[str]:
    return [find_column(path, names, flag, name) for flag, name in wanted.items()]


def is_missing(value: object) -> bool:
    """None, or one of pandas' two marks, of which NA cannot even be compared."""
    return value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>"))


@contextmanager
def open_table(path: Path, stream: IO[bytes], encoding: str, wanted: Wanted) -> Iterator[Delimited]:
    try:
        with open_delimited(
            path, stream, lambda row: all(map(partial(matching, row), wanted.values())), encoding
        ) as table:
            _find_columns(path, table.header, wanted)
            yield table
    except HeaderNotFoundError as error:
        _find_columns(path, error.likely_header, wanted)
        raise


@contextmanager
def _open_parquet(path: Path, stream: IO[bytes]) -> Iterator[Any]:
    # These settings read page by page. The defaults load a whole row group's column.
    read = partial(pyarrow.parquet.ParquetFile, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    if not is_compressed(path):
        yield read(stream)
        return
    with path.open("rb") as raw, tempfile.TemporaryFile() as copy:
        # A name such as x.parquet.gzip often means only that the pages inside are compressed.
        if raw.read(4) == b"PAR1":
            yield read(raw)
        else:
            # Parquet's index is at its end, and a compressed stream cannot be read backwards.
            shutil.copyfileobj(stream, copy)
            yield read(copy)


def _open_arrow(stream: IO[bytes]) -> tuple[list[str], Iterable[Any]]:
    # Arrow has a file format, which Feather uses, and a stream format, which `datasets` uses.
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    reader = pyarrow.ipc.open_file(stream) if is_file else pyarrow.ipc.open_stream(stream)
    return reader.schema.names, map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader


def columnar_batches(
    path: Path, stream: IO[bytes], wanted: Wanted, *, whole_rows: bool = False, row_group: int | None = None
) -> Iterator[Any]:
    """Small record batches of a Parquet or Arrow file, with the wanted columns alone unless `whole_rows`."""
    try:
        if format_suffix(path) in PARQUET:
            with _open_parquet(path, stream) as file:
                columns = _find_columns(path, file.schema_arrow.names, wanted)
                groups = None if row_group is None else [row_group]
                yield from file.iter_batches(_BATCH_ROWS, groups, None if whole_rows else columns, use_threads=False)
            return
        names, batches = _open_arrow(stream)
        columns = _find_columns(path, names, wanted)
        for batch in batches:
            chosen = batch if whole_rows else batch.select(columns)
            yield from (chosen.slice(start, _BATCH_ROWS) for start in range(0, len(chosen), _BATCH_ROWS))
    except pyarrow.ArrowException as error:
        raise damaged(path, error) from error


def json_values(path: Path, stream: IO[bytes], encoding: str) -> Iterator[tuple[int, Any]]:
    """Each value with its line, or if the file is one array, with its place in that as a negative number."""
    decode = json.JSONDecoder(strict=False).raw_decode
    with as_text(stream, path, encoding) as text:
        for number, line in enumerate(bounded_lines(text, path), start=1):
            if not (line := line.strip("\ufeff \t\n")):
                continue
            if line[0] == "[":
                line = f"{line}\n{text.read(MAX_ROW_CHARACTERS)}".rstrip()
                if text.read(1):
                    raise InputError(
                        f"{path} is one JSON array of over {MAX_ROW_CHARACTERS:,} characters. "
                        "Save it as JSON Lines, with one record a line."
                    )
            try:
                value, end = decode(line)
                if end < len(line):
                    raise json.JSONDecodeError("Extra data", line, end)
            except (ValueError, RecursionError) as error:
                if "\0" in line[:2]:
                    raise wrong_encoding(path, encoding) from None
                raise InputError(
                    f"{path}, line {number + getattr(error, 'lineno', 1) - 1}: not valid JSON "
                    f"({getattr(error, 'msg', error)}). The file is cut short, or does not have one record a line. "
                    "Mend the line or export the file again."
                ) from error
            if line[0] == "[":
                yield from ((-index, item) for index, item in enumerate(value, start=1))
            elif value is not None:
                yield number, value


def json_place(number: int) -> str:
    return f"line {number}" if number > 0 else f"item {-number}"


def read_records(path: Path, encoding: str, wanted: Wanted) -> Iterator[tuple[str, Any]]:
    """Each whole row, and where it stands. A row is a dict, except where a JSON file has some other value."""
    suffix = format_suffix(path)
    with open_bytes(path) as stream:
        if suffix in JSON:
            yield from ((json_place(number), value) for number, value in json_values(path, stream, encoding))
        elif suffix in DELIMITED:
            with open_table(path, stream, encoding, wanted) as table:
                yield from ((f"line {line}", dict(zip(table.header, row, strict=True))) for line, row in table.rows)
        else:
            rows = (
                row for batch in columnar_batches(path, stream, wanted, whole_rows=True) for row in batch.to_pylist()
            )
            yield from ((f"row {number}", row) for number, row in enumerate(rows, start=1))
