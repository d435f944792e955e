"""The documents of a file in any format. No row is lost without a count or a refusal."""

import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from dropout_decay.base.errors import InputError
from dropout_decay.data.corpus import Corpus
from dropout_decay.data.readers import records
from dropout_decay.data.readers.streams import MAX_ROW_CHARACTERS, as_text, format_suffix, open_bytes, wrong_encoding
from dropout_decay.data.tokens.pieces import split_long_text, tidy

PLAIN_TEXT = ("", ".txt", ".text", ".raw", ".tokens")
_BLOCK_CHARACTERS = 1 << 18
_SURVEYED_ROWS, _SURVEYED_CHARACTERS = 200_000, 1 << 25
_WIKITEXT_HEADING = re.compile(r" = .* = *\n")
_WIKITEXT_TITLE = re.compile(r" = [^=].* = *\n")
_WIKITEXT_SEARCH_CHARACTERS = 1 << 18
_FLAG = "--text-column"


@dataclass(frozen=True)
class Part:
    """A file, or as much of it as a sample takes."""

    path: Path
    size: int = 0
    start: int | None = None
    """Of a file of lines: the documents that begin in the `size` bytes from here."""
    row_group: int | None = None
    share: float = 1.0
    """Reading stops after this much of it."""


class DocumentReader:
    def __init__(self, corpus: Corpus, *, text_files_are_documents: bool = False) -> None:
        self.corpus, self.text_files_are_documents = corpus, text_files_are_documents
        self.column = corpus.text_column or "text"
        self.n_empty_rows = 0
        self._surveyed: set[object] = set()

    def read(self, part: Part) -> Iterator[str]:
        path, suffix = part.path, format_suffix(part.path)
        with open_bytes(path) as file:
            stream = file if part.start is None else _whole_documents(file, part.start, part.size, suffix in PLAIN_TEXT)
            if suffix in records.TABLES:
                is_wikitext, rows = _starts_as_wikitext(self._rows(part, stream))
                documents = _articles(rows) if is_wikitext else rows
            else:
                has_documents = suffix in PLAIN_TEXT and not self.text_files_are_documents
                documents = self._from_text(path, stream, has_documents)
            if part.share == 1:
                yield from documents
                return
            last = None
            for document in documents:
                yield document
                position = os.lseek(file.fileno(), 0, os.SEEK_CUR)
                last = last or (position if part.row_group else 0) + part.share * part.size
                if position > last:
                    return

    def _from_text(self, path: Path, stream: IO[bytes], parted_by_blank_lines: bool) -> Iterator[str]:
        with as_text(stream, path, self.corpus.encoding) as text:
            first = text.read(_BLOCK_CHARACTERS)
            # Without a byte-order mark, UTF-16 passes for UTF-8 with a NUL after each letter.
            if 4 * first.rstrip("\0\n").count("\0") > len(first):
                raise wrong_encoding(path, self.corpus.encoding)
            if parted_by_blank_lines and _starts_as_wikitext(io.StringIO(first))[0]:
                yield from _articles(chain(io.StringIO(first + text.readline(_BLOCK_CHARACTERS)), text))
                return
            pending = ""
            for block in chain([first], iter(lambda: text.read(_BLOCK_CHARACTERS), "")):
                pending = tidy(pending + block)
                if parted_by_blank_lines:
                    *ended, pending = pending.split("\n\n")
                    yield from ended
                *ended, pending = split_long_text(pending)
                yield from ended
            yield pending

    def _rows(self, part: Part, stream: IO[bytes]) -> Iterator[str]:
        path, suffix = part.path, format_suffix(part.path)
        if suffix in records.JSON:
            values = self._json_texts(path, stream)
        elif suffix in records.DELIMITED:
            values = self._delimited_texts(path, stream)
        else:
            batches = records.columnar_batches(path, stream, {_FLAG: self.column}, row_group=part.row_group)
            values = chain.from_iterable(batch.column(0).to_pylist() for batch in batches)
        for value in values:
            if value and type(value) is str:
                yield value
            elif value and isinstance(value, bytes):
                with as_text(io.BytesIO(value), path, self.corpus.encoding) as text:
                    yield text.read()
            elif value in ("", b"") or records.is_missing(value):
                self._pass_over(path)
            else:
                raise not_text(f"{path}, column {self.column!r}", value)

    def _json_texts(self, path: Path, stream: IO[bytes]) -> Iterator[object]:
        key = self.column
        for number, record in records.json_values(path, stream, self.corpus.encoding):
            if type(record) is dict:
                if key not in record:
                    if not records.matching(record, self.column):
                        self._pass_over(path, record)
                        continue
                    key = records.find_column(path, record, _FLAG, self.column)
                record = record[key]
            if not (type(record) is str or records.is_missing(record)):
                raise not_text(f"{path}, {records.json_place(number)}", record)
            yield record

    def _delimited_texts(self, path: Path, stream: IO[bytes]) -> Iterator[str]:
        if path.stat().st_size == 0:
            return
        with records.open_table(path, stream, self.corpus.encoding, {_FLAG: self.column}) as table:
            index = table.header.index(records.find_column(path, table.header, _FLAG, self.column))
            # A spreadsheet's last row may be its totals, labelled in the first column, which may be the text's.
            may_be_total = False
            for _, cells in table.rows:
                if may_be_total:
                    yield "Total"
                if not (may_be_total := index == 0 and cells[0] == "Total" and len(cells) > 1):
                    yield cells[index]

    def _pass_over(self, path: Path, record: dict[str, Any] | None = None) -> None:
        """Count a row without text, after checking that such rows do not keep their text in another column."""
        self.n_empty_rows += 1
        if (kind := (path, frozenset(record or ()))) not in self._surveyed and len(self._surveyed) < 1000:
            self._surveyed.add(kind)
            rows = (row for _, row in records.read_records(path, self.corpus.encoding, {_FLAG: self.column}))
            check_rows_without_text(path, rows, self.corpus.text_column, record)


def not_text(place: str, value: object) -> InputError:
    return InputError(
        f"{place}: expected text, but found {type(value).__name__} {str(value)[:40]}. "
        f"Name a column of strings with {_FLAG}."
    )


def _is_prose(text: str) -> bool:
    return len(text) > 20 and (" " in text or not text.isascii())


def check_rows_without_text(
    source: object, rows: Iterable[Any], chosen: str | None, found: dict[str, Any] | None = None
) -> None:
    """Refuse rows without text that have some column filled which the rows with text never have.

    Writers leave out a key whose value is null, so a missing key alone proves nothing. `found` is a row without the
    key, which may lie beyond the rows that are surveyed.
    """
    column, characters = chosen or "text", 0
    names: dict[str, None] = {}
    beside_text: set[str] = set()
    instead: Counter[str] = Counter()
    n_rows = n_with_text = n_with_key = 0

    def suspects(row: dict[str, Any], has_key: bool) -> list[str]:
        # Where the key is there but empty, a user who named it has chosen, and a link or an id is no document.
        if has_key:
            return [] if chosen else [name for name, of in row.items() if isinstance(of, str) and _is_prose(of)]
        return [name for name, of in row.items() if of and isinstance(of, str | list | dict)]

    for row in islice(rows, _SURVEYED_ROWS):
        if isinstance(row, dict):
            keys = records.matching(row, column)
            names.update(dict.fromkeys(row))
            n_rows, n_with_key = n_rows + 1, n_with_key + bool(keys)
            if any(isinstance(row[key], str | bytes) and row[key] for key in keys):
                n_with_text += 1
                beside_text.update(name for name, value in row.items() if value is not None and value != "")
            else:
                instead.update(suspects(row, bool(keys)))
            characters += sum(len(value) for value in row.values() if isinstance(value, str))
        elif isinstance(row, str):
            n_rows, n_with_key, n_with_text = n_rows + 1, n_with_key + 1, n_with_text + 1
        if characters > _SURVEYED_CHARACTERS:
            break
    if not n_with_key:
        records.find_column(source, names, _FLAG, column)
    counts = Counter(suspects(found or {}, False)) | instead
    others = {name: count for name, count in counts.items() if name not in beside_text or 2 * n_with_key < n_rows}
    if others:
        listed = ", ".join(f"{count:,} have {name[:40]!r}" for name, count in Counter(others).most_common(5))
        raise InputError(
            f"{source}: of {n_rows:,} rows read, {n_with_text:,} have {column!r}, and of those without it {listed}. "
            "Those rows would be lost. Give every document the same column, or remove the rows that are no documents."
        )


def _next_boundary(file: IO[bytes], place: int, seeks_blank_line: bool) -> int:
    """Where the next line starts, or the next paragraph if one is near."""
    if not place:
        return 0
    file.seek(place - 1)
    place += len(file.readline(MAX_ROW_CHARACTERS)) - 1
    blank_line = re.search(rb"(^|\n)[ \t\r]*\n", file.read(_BLOCK_CHARACTERS)) if seeks_blank_line else None
    return place + (blank_line.end() if blank_line else 0)


def _whole_documents(file: IO[bytes], start: int, size: int, is_plain: bool) -> IO[bytes]:
    first, stop = (_next_boundary(file, place, is_plain) for place in (start, start + size))
    file.seek(first)
    return io.BytesIO(file.read(max(0, stop - first)))


def _starts_as_wikitext(rows: Iterator[str]) -> tuple[bool, Iterator[str]]:
    """Whether the rows are single lines up to a WikiText heading, and the same rows again."""
    seen = []
    budget = _WIKITEXT_SEARCH_CHARACTERS
    for row in rows:
        seen.append(row)
        budget -= len(row)
        if _WIKITEXT_HEADING.fullmatch(row):
            return True, chain(seen, rows)
        if budget < 0 or (row.strip() and row.find("\n") != len(row) - 1):
            break
    return False, chain(seen, rows)


def _articles(lines: Iterable[str]) -> Iterator[str]:
    article: list[str] = []
    size = 0
    for line in lines:
        if _WIKITEXT_TITLE.fullmatch(line) or size > MAX_ROW_CHARACTERS:
            yield "".join(article)
            article, size = [], 0
        if line.strip():
            article.append(line)
            size += len(line)
    yield "".join(article)
