"""The one reader of CSV and TSV files, as spreadsheets and people save them."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO

from dropout_decay.base.errors import InputError
from dropout_decay.data.readers.streams import (
    MAX_ROW_CHARACTERS,
    as_text,
    bounded_lines,
    format_suffix,
    wrong_encoding,
)

SEPARATORS = (",", ";", "\t")
HEADER_SEARCH_LINES = 50
_QUOTING_SEARCH_CHARACTERS = 1 << 23
_LONGEST_NAME_WORDS = 8
# A lone column does not reveal its separator, so nothing may split its rows.
_NO_SEPARATOR = "\uffff"
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_QUOTED_CELL = re.compile(r'"[^"]*(""[^"]*)*"')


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
        """The widest row of short names near the top: titles are narrower, and prose is longer."""
        rows = [[cell for cell in row if cell] for row in self.first_rows[:5]]
        short = [row for row in rows if all(len(cell.split()) <= 3 and not _NUMBER.fullmatch(cell) for cell in row)]
        return max(short or rows[:1], key=len, default=[])


@contextmanager
def open_delimited(
    path: Path, stream: IO[bytes], has_columns: Callable[[list[str]], bool], encoding: str = "utf-8-sig"
) -> Iterator[Delimited]:
    """Stream the rows below the header, whose stripped cells must satisfy `has_columns`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with as_text(stream, path, encoding) as text:
        lines = bounded_lines(text, path)
        above: list[str] = []
        for number, line in enumerate(islice(lines, HEADER_SEARCH_LINES), start=1):
            if number == 1 and "\0" in line:
                raise wrong_encoding(path, encoding)
            if number == 1 and line.startswith("```"):
                raise InputError(f"{path} starts with a Markdown code fence. Remove both ``` lines.")
            for header, separator in _readings(line):
                if any(header) and has_columns(header) and _can_be_header(header, separator, above):
                    yield Delimited(header, separator, _rows(path, lines, header, separator, number))
                    return
            above.append(line)
        raise HeaderNotFoundError(path, [cells for line in above if any(cells := _readings(line)[0][0])])


def _cells(line: str, separator: str) -> list[str]:
    reader = csv.reader([line.lstrip("\ufeff")], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def _readings(line: str) -> list[tuple[list[str], str]]:
    """The line's cells under each separator, widest first."""
    return sorted(((_cells(line, of), of) for of in SEPARATORS), key=lambda reading: -len(reading[0]))


def _can_be_header(cells: list[str], separator: str, above: list[str]) -> bool:
    """A row of data may hold a column's name too. It gives itself away by its values, or by the table above it."""
    earlier = [_cells(line, separator) for line in above]
    n_numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    if max(len(cell.split()) for cell in cells) > _LONGEST_NAME_WORDS:
        return False
    if not any(map(any, earlier)):
        return not _NUMBER.fullmatch(cells[0]) or n_numbers > 1  # pandas numbers the columns that have no name
    # Titles are narrower than the header, or else a blank line parts them from it.
    width = sum(map(bool, cells))
    n_as_wide = sum(sum(map(bool, row)) >= width for row in earlier)
    return not n_numbers and (not n_as_wide or (not any(earlier[-1]) and n_as_wide <= 3))


def _quotes_are_text(path: Path, lines: list[str], width: int) -> bool:
    """Whether a TSV file was written without quoting, as its standard has it, and not as a spreadsheet writes it."""
    rows = [line.split("\t") for line in lines if line.strip()]
    if any(len(row) != width for row in rows):
        return False
    # The last row is left out, since in a file that was cut short it proves nothing.
    cells = [cell.strip() for row in rows[:-1] for cell in row if '"' in cell]
    if width == 1:
        return _quotes_are_text_in_one_column(path, lines)
    return not cells or not all(map(_QUOTED_CELL.fullmatch, cells))


def _quotes_are_text_in_one_column(path: Path, lines: list[str]) -> bool:
    """Here any line could be a row, so only the share of cells with line breaks tells the two apart."""
    try:
        spans = Counter("\n" in row[0] for row in csv.reader(lines, delimiter="\t", strict=True) if row)
    except csv.Error as error:
        return "end of data" not in str(error) or sum('"' in line for line in lines) < len(lines) / 10
    if 0 < 10 * spans[True] < spans[False]:
        raise InputError(
            f"{path} has {spans[True]:,} quote(s) that close on a later line, among {spans[False]:,} rows of one "
            "line. They may be stray quotes or cells with line breaks. Save it as JSON Lines, or as a CSV file."
        )
    return False


def _first_lines(lines: Iterable[str]) -> Iterator[str]:
    left = _QUOTING_SEARCH_CHARACTERS
    for line in lines:
        yield line
        if (left := left - len(line)) < 0:
            return


def _check_no_rows_are_merged(cells: list[str], separator: str) -> None:
    """Two stray quotes make one valid cell of all the rows between them, which still begin with their numbers."""
    for cell in cells[1:]:
        swallowed = cell.split("\n")[1:]
        if swallowed and all(line.partition(separator)[0].isdecimal() and separator in line for line in swallowed):
            raise csv.Error(f"a quote opens here and takes in the next {len(swallowed):,} rows")


def _rows(
    path: Path, lines: Iterator[str], header: list[str], separator: str, header_line: int
) -> Iterator[tuple[int, list[str]]]:
    width = len(header)
    named_width = max(index for index, name in enumerate(header, start=1) if name)
    is_unquoted = False
    if separator == "\t" or (width == 1 and format_suffix(path) == ".tsv"):
        first = list(_first_lines(lines))
        is_unquoted, lines = _quotes_are_text(path, first, width), chain(first, lines)
    reader = csv.reader(
        lines,
        delimiter=separator if width > 1 else _NO_SEPARATOR,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    number = header_line + 1
    try:
        for cells in reader:
            following = header_line + reader.line_num + 1
            # Files that were joined end to end repeat their header.
            if any(map(str.strip, cells)) and cells != header:
                if following - number > 1 and cells[0].isdecimal():
                    _check_no_rows_are_merged(cells, separator)
                if len(cells) != width:
                    if len(cells) < named_width or any(map(str.strip, cells[width:])):
                        raise csv.Error(f"the header has {named_width} cells and this row has {len(cells)}")
                    cells = cells[:width] + [""] * (width - len(cells))
                yield number, cells
            number = following
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: {error}. The file is cut short, or a cell with a quote, a line break "
            f"or {separator!r} in it is not quoted. Mend the row or export the file again."
        ) from error
