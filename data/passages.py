"""Text in one canonical form, without repeats.

Everything here works on paragraphs and never on rows or files, because a text file cannot tell
the end of a paragraph from the end of a document. That is why the format makes no difference.
"""

import unicodedata
from collections.abc import Iterable, Iterator

MAX_LINE_CHARACTERS = 1 << 14
MAX_PASSAGE_CHARACTERS = 1 << 16
HEADING_CHARACTERS = 32
MAX_HEADINGS_IN_A_ROW = 4
# Longer than a line of wrapped prose or code, so probably a document or a paragraph in itself.
LONG_LINE_CHARACTERS = 80
# So many lines without a blank one are a list of documents, even if they are not long.
LIST_LINES = 200


def cut_at_spaces(text: str, limit: int) -> list[str]:
    """Pieces of at most `limit` characters that join to `text`, each cut before a space if there is one."""
    pieces, start = [], 0
    while len(text) - start > limit:
        space = text.rfind(" ", start + 1, start + limit + 1)
        end = space if space > 0 else start + limit
        pieces.append(text[start:end])
        start = end
    return [*pieces, text[start:]]


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    """Lines without trailing spaces. A very long one comes in pieces, of which the last has the newline."""
    pending = ""
    for chunk in chunks:
        for start in range(0, len(chunk), MAX_PASSAGE_CHARACTERS):
            block = chunk[start : start + MAX_PASSAGE_CHARACTERS].replace("\ufeff", "").replace("\xa0", " ")
            *lines, pending = unicodedata.normalize("NFC", pending + block).split("\n")
            for line in lines:
                *pieces, last = cut_at_spaces(line, MAX_LINE_CHARACTERS)
                yield from pieces
                yield last.rstrip() + "\n"
            *pieces, pending = cut_at_spaces(pending, MAX_LINE_CHARACTERS)
            yield from pieces


def split_passages(chunks: Iterable[str]) -> Iterator[str]:
    """The paragraphs, each with one blank line after it. A very long one comes in several passages.

    The text must end with a blank line.
    """
    lines: list[str] = []
    size = 0
    for line in _lines(chunks):
        if not lines:
            if line.isspace():
                continue
            # One space is padding; more is indentation.
            if line[0] == " " and not line[1].isspace():
                line = line[1:]
        elif line == "\n" and lines[-1].endswith("\n"):
            yield "".join(lines) + "\n"
            lines, size = [], 0
            continue
        elif size > MAX_PASSAGE_CHARACTERS:
            yield "".join(lines)
            lines, size = [], 0
        lines.append(line)
        size += len(line)


def _key(text: str) -> int:
    return hash(" ".join(text.split()))


def drop_repeats(passages: Iterable[str]) -> Iterator[str]:
    """Each passage and long line once, except for headings that recur in the middle of new text."""
    seen: set[int] = set()
    headings: list[str] = []
    after_new_text = in_list = False
    for passage in passages:
        key = _key(passage)
        is_short = len(passage.strip()) < HEADING_CHARACTERS
        if key in seen and is_short and len(headings) < MAX_HEADINGS_IN_A_ROW:
            headings.append(passage)
            continue
        in_list = in_list or passage.count("\n") > LIST_LINES
        shortest_line = HEADING_CHARACTERS if in_list else LONG_LINE_CHARACTERS
        in_list = in_list and not passage.endswith("\n\n")
        new_text = "" if key in seen else _drop_repeated_lines(passage, seen, shortest_line)
        seen.add(key)
        is_new = bool(new_text.strip())
        if is_new:
            if after_new_text and not is_short:
                yield from headings
            yield new_text
        headings, after_new_text = [], is_new


def _drop_repeated_lines(passage: str, seen: set[int], shortest_line: int) -> str:
    kept = []
    for line in passage.split("\n"):
        if len(line.strip()) >= shortest_line:
            if (key := _key(line)) in seen:
                continue
            seen.add(key)
        kept.append(line)
    return "\n".join(kept)
