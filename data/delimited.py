"""The one reader of CSV and TSV files, as spreadsheets and people save them."""

import csv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from dropout_decay.data.streams import MAX_ROW_CHARACTERS, bounded_lines, open_text, wrong_encoding
from dropout_decay.schedules.errors import InputError

SEPARATORS = (",", ";", "\t")
HEADER_SEARCH_LINES = 50
# A lone column does not reveal its separator, so nothing may split its rows.
_NO_SEPARATOR = "\uffff"


@dataclass(frozen=True)
class Delimited:
    header: list[str]
    separator: str
    rows: Iterator[tuple[int, list[str]]]
    """Each row's first line number, counted from 1, and as many cells as the header has."""


class HeaderNotFoundError(InputError):
    def __init__(self, path: Path, first_rows: list[list[str]]) -> None:
        super().__init__(
            f"{path} has no header row with the expected columns in its first {HEADER_SEARCH_LINES} lines. "
            "Add a row that names them."
        )
        self.first_rows = first_rows
        """The cells of the non-empty lines that were searched."""

    @property
    def likely_header(self) -> list[str]:
        """The widest row of short cells near the top: titles are narrower, and prose is longer."""
        rows = [[cell for cell in row if cell] for row in self.first_rows[:5]]
        short = [row for row in rows if all(len(cell.split()) <= 3 for cell in row)]
        return max(short or rows[:1], key=len, default=[])


@contextmanager
def open_delimited(
    path: Path, is_header: Callable[[list[str]], bool], encoding: str = "utf-8-sig"
) -> Iterator[Delimited]:
    """Stream the rows below the first line whose stripped cells satisfy `is_header`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path, encoding) as stream:
        lines = bounded_lines(stream, path)
        first_rows = []
        for number, line in enumerate(islice(lines, HEADER_SEARCH_LINES), start=1):
            if number == 1 and "\0" in line:
                raise wrong_encoding(path, encoding)
            if number == 1 and line.startswith("```"):
                raise InputError(f"{path} starts with a Markdown code fence. Remove both ``` lines.")
            readings = [(_cells(line, separator), separator) for separator in SEPARATORS]
            readings.sort(key=lambda reading: -len(reading[0]))
            for header, separator in readings:
                if any(header) and is_header(header):
                    yield Delimited(header, separator, _rows(path, lines, header, separator, number))
                    return
            if any(widest := readings[0][0]):
                first_rows.append(widest)
        raise HeaderNotFoundError(path, first_rows)


def _cells(line: str, separator: str) -> list[str]:
    reader = csv.reader([line.lstrip("\ufeff")], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def _rows(
    path: Path, lines: Iterator[str], header: list[str], separator: str, header_line: int
) -> Iterator[tuple[int, list[str]]]:
    width = len(header)
    named_width = max(index for index, name in enumerate(header, start=1) if name)
    delimiter = separator if width > 1 else _NO_SEPARATOR
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = header_line + 1
    try:
        for cells in reader:
            # Files that were joined end to end repeat their header.
            if any(map(str.strip, cells)) and cells != header:
                if len(cells) < named_width or any(map(str.strip, cells[width:])):
                    raise csv.Error(f"the header has {named_width} cells and this row has {len(cells)}")
                yield number, cells[:width] + [""] * (width - len(cells))
            number = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: {error}. The file is cut short, or a cell with a quote, a line break "
            f"or {separator!r} in it is not quoted. Mend the row or export the file again."
        ) from error
