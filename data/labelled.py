"""Labelled examples of a concept, from a CSV, JSON Lines or Parquet file."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dropout_decay.data.corpus import Corpus
from dropout_decay.data.delimited import HeaderNotFoundError, open_delimited
from dropout_decay.data.records import RECORD_READERS, json_values, open_parquet, read_delimited, read_parquet
from dropout_decay.data.streams import damaged, format_suffix
from dropout_decay.schedules.errors import InputError

MOST_EXAMPLES = 100_000
MOST_CHARACTERS = 50_000_000

Row = tuple[str, Sequence[object]]
"""Where it stands, and its text, label and perhaps group."""


@dataclass(frozen=True)
class Example:
    """A text or label that is missing is empty."""

    text: str
    label: str
    group: str = ""


def _is_missing(value: object) -> bool:
    """None, or one of pandas' two marks, of which NA cannot even be compared."""
    return not isinstance(value, str) and str(value) in ("None", "nan", "<NA>")


def _name(value: object, place: str) -> str:
    """One spelling for what formats and typists write differently: True and "TRUE", 1 and "1.0", "Yes " and "yes"."""
    if _is_missing(value):
        return ""
    if isinstance(value, Iterable) and not isinstance(value, str):
        raise InputError(f"{place}: expected one label or group, but found {str(value)[:40]!r}. Give each row one.")
    name = " ".join(unicodedata.normalize("NFC", str(value)).casefold().split())
    return re.sub(r"^(-?\d+)\.0$", r"\1", name.encode(errors="replace").decode())


def _collect(rows: Iterable[Row]) -> list[Example]:
    examples, n_characters = [], 0
    for place, (text, *names) in rows:
        if not (isinstance(text, str) or _is_missing(text)):
            raise InputError(f"{place}: expected text, but found {type(text).__name__} {str(text)[:40]!r}. Quote it.")
        stripped = text.strip() if isinstance(text, str) else ""
        examples.append(Example(stripped, *(_name(value, place) for value in names)))
        n_characters += len(stripped)
        if len(examples) > MOST_EXAMPLES or n_characters > MOST_CHARACTERS:
            raise InputError(
                f"{place}: a probe takes {MOST_EXAMPLES:,} examples and {MOST_CHARACTERS:,} characters at most. "
                "Give a sample of them."
            )
    return examples


def given_examples(rows: Iterable[Sequence[object]]) -> list[Example]:
    def numbered() -> Iterator[Row]:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, tuple | list) or len(row) not in (2, 3):
                raise InputError(
                    f"Example {number} is {str(row)[:40]!r}, not (text, label) or (text, label, group). "
                    "From a frame, give zip(frame.text, frame.label)."
                )
            yield f"Example {number}", row

    return _collect(numbered())


def _matches(names: Iterable[str], wanted: str) -> list[str]:
    return [name for name in names if name.strip().casefold() == wanted.strip().casefold()]


def _columns(path: Path, names: Sequence[str], wanted: dict[str, str]) -> list[str]:
    """The file's own spelling of each wanted column."""
    found = []
    for flag, name in wanted.items():
        matches = _matches(names, name)
        if len(matches) > 1 and matches.count(name) != 1:
            raise InputError(f"{path} has several columns called {name!r}. Rename all but one.")
        if not matches:
            has = ", ".join(repr(each[:40]) for each in names[:30]) or "none"
            raise InputError(f"{path} has no column called {name!r}. It has: {has}. Name the right one with {flag}.")
        found.append(name if name in matches else matches[0])
    return found


def _delimited_rows(path: Path, wanted: dict[str, str], encoding: str) -> Iterator[Row]:
    try:
        with open_delimited(path, lambda row: all(_matches(row, name) for name in wanted.values()), encoding) as table:
            indices = [table.header.index(name) for name in _columns(path, table.header, wanted)]
            for number, cells in table.rows:
                yield f"{path}, line {number}", [cells[index] for index in indices]
    except HeaderNotFoundError as error:
        partial = (row for row in error.first_rows if any(_matches(row, name) for name in wanted.values()))
        _columns(path, next(partial, error.likely_header), wanted)
        raise


def _json_rows(path: Path, wanted: dict[str, str], encoding: str) -> Iterator[Row]:
    # Writers leave out a key whose value is null, so only the whole file shows that a column is missing.
    keys: dict[str, None] = {}
    for place, record in json_values(path, encoding):
        if not isinstance(record, dict):
            raise InputError(f'{path}, {place}: expected a record such as {{"text": "...", "label": "..."}}.')
        keys.update(dict.fromkeys(record))
        cells = [
            record[_columns(path, list(record), {flag: name})[0]] if _matches(record, name) else None
            for flag, name in wanted.items()
        ]
        yield f"{path}, {place}", cells
    for flag, name in wanted.items():
        if not _matches(keys, name):
            _columns(path, list(keys), {flag: name})


def _parquet_rows(path: Path, wanted: dict[str, str], encoding: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    with open_parquet(path) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
            columns = _columns(path, file.schema_arrow.names, wanted)
            records = (record for batch in file.iter_batches(1024, columns=columns) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield f"{path}, row {number}", [record[name] for name in columns]
        except pyarrow.ArrowException as error:
            raise damaged(path, error) from error


def read_examples(
    path: Path,
    *,
    text_column: str = "text",
    label_column: str = "label",
    group_column: str | None = None,
    encoding: str = "utf-8-sig",
) -> list[Example]:
    Corpus((), encoding)  # checks the encoding's name
    suffix = format_suffix(path)
    if suffix not in RECORD_READERS:
        raise InputError(
            f"{path} is not a table of examples. Save it with `text` and `label` columns, "
            f"as one of {', '.join(RECORD_READERS)}."
        )
    alike: dict[object, Callable[[Path, dict[str, str], str], Iterator[Row]]]
    alike = {read_delimited: _delimited_rows, read_parquet: _parquet_rows}
    wanted = {"--text-column": text_column, "--label-column": label_column}
    if group_column is not None:
        wanted["--group-column"] = group_column
    return _collect(alike.get(RECORD_READERS[suffix], _json_rows)(path, wanted, encoding))
