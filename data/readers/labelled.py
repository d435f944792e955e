"""Labelled examples of a concept, from a CSV, JSON Lines or Parquet file."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dropout_decay.base.errors import InputError
from dropout_decay.data.corpus import check_encoding
from dropout_decay.data.readers.records import TABLES, Wanted, find_column, is_missing, matching, read_records
from dropout_decay.data.readers.streams import format_suffix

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


def _name(value: object, place: str) -> str:
    """One spelling for what formats and typists write differently: True and "TRUE", 1 and "1.0", "Yes " and "yes"."""
    if is_missing(value):
        return ""
    if isinstance(value, Iterable) and not isinstance(value, str):
        raise InputError(f"{place}: expected one label or group, but found {str(value)[:40]!r}. Give each row one.")
    name = " ".join(unicodedata.normalize("NFC", str(value)).casefold().split())
    return re.sub(r"^(-?\d+)\.0$", r"\1", name.encode(errors="replace").decode())


def _collect(rows: Iterable[Row]) -> list[Example]:
    examples, n_characters = [], 0
    for place, (text, *names) in rows:
        if not (isinstance(text, str) or is_missing(text)):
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


def _rows(path: Path, wanted: Wanted, encoding: str) -> Iterator[Row]:
    # JSON writers leave out a key whose value is null, so only the whole file shows that a column is missing.
    keys: dict[str, None] = {}
    for place, record in read_records(path, encoding, wanted):
        if not isinstance(record, dict):
            raise InputError(f'{path}, {place}: expected a record such as {{"text": "...", "label": "..."}}.')
        keys.update(dict.fromkeys(record))
        cells = [
            record[find_column(path, record, flag, name)] if matching(record, name) else None
            for flag, name in wanted.items()
        ]
        yield f"{path}, {place}", cells
    for flag, name in wanted.items():
        if keys and not matching(keys, name):
            find_column(path, keys, flag, name)


def read_examples(
    path: Path,
    *,
    text_column: str = "text",
    label_column: str = "label",
    group_column: str | None = None,
    encoding: str = "utf-8-sig",
) -> list[Example]:
    check_encoding(encoding)
    if format_suffix(path) not in TABLES:
        raise InputError(
            f"{path} is not a table of examples. Save it with `text` and `label` columns, "
            f"as one of {', '.join(TABLES)}."
        )
    wanted = {"--text-column": text_column, "--label-column": label_column}
    if group_column is not None:
        wanted["--group-column"] = group_column
    return _collect(_rows(path, wanted, encoding))
