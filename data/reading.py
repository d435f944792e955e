"""A file of any format as one stream of text, with a blank line after each document."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from dropout_decay.data.corpus import Corpus
from dropout_decay.data.records import RECORD_READERS
from dropout_decay.data.streams import format_suffix, open_text, wrong_encoding

DOCUMENT_END = "\n\n"
_BLOCK_CHARACTERS = 1 << 16
_WIKITEXT_SEARCH_CHARACTERS = 1 << 18
_WIKITEXT_HEADING = re.compile(r" = .* = *\n")
_WIKITEXT_TITLE = re.compile(r" = [^=].* = *\n")


def read_text(path: Path, corpus: Corpus, max_rows: int | None = None) -> Iterator[str]:
    if read_records := RECORD_READERS.get(format_suffix(path)):
        rows: Iterator[str] = map(_as_if_saved, read_records(path, corpus))
        row_end = DOCUMENT_END
    else:
        rows, row_end = _read_plain(path, corpus.encoding), ""
    is_wikitext, rows = _detect_wikitext(islice(rows, max_rows))
    yield from _join_articles(rows) if is_wikitext else (row + row_end for row in rows)
    yield DOCUMENT_END


def _as_if_saved(row: str) -> str:
    """What a text file would hold: plain newlines, and none of the half characters that JSON allows."""
    return row.replace("\r\n", "\n").replace("\r", "\n").encode(errors="replace").decode()


def _read_plain(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as stream:
        while line := stream.readline(_BLOCK_CHARACTERS):
            # Without a byte-order mark, UTF-16 passes for UTF-8 with a NUL after each letter.
            if 4 * line.rstrip("\0\n").count("\0") > len(line):
                raise wrong_encoding(path, encoding)
            yield line


def _detect_wikitext(rows: Iterator[str]) -> tuple[bool, Iterator[str]]:
    """Whether the rows are single lines up to a WikiText heading, and the same rows again."""
    seen = []
    budget = _WIKITEXT_SEARCH_CHARACTERS
    for row in rows:
        seen.append(row)
        budget -= len(row) + 1
        if _WIKITEXT_HEADING.fullmatch(row):
            return True, chain(seen, rows)
        if budget < 0 or (row.strip() and row.find("\n") != len(row) - 1):
            break
    return False, chain(seen, rows)


def _join_articles(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        if _WIKITEXT_TITLE.fullmatch(line):
            yield DOCUMENT_END
        if line.strip():
            yield line
