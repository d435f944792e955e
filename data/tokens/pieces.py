"""Documents in one canonical form, cut into pieces if they are long, and the two orders in which pieces come.

Nothing here depends on a file, so the same documents give the same pieces in any format and sharding.
"""

import re
import unicodedata
from collections.abc import Callable, Generator, Iterable
from operator import itemgetter
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

DOCUMENT_END = "\n\n"
WHOLE_DOCUMENT_CHARACTERS = 8192
# Several windows of a usual block, and yet small enough that a short prefix draws on many documents.
PIECE_CHARACTERS = 2048
# A text without end is taken for several documents of this length, which bounds the memory that it needs.
_LONGEST_DOCUMENT = 1 << 20
# In a stream, a heading or a "Yes." may recur. Anything longer is a copy.
_SHORTEST_COPY = 32
# Where order is kept, this many pieces in a row are set aside together, so that no hole is cut in a document.
_LINKED_PIECES = 16
_SPACES_AT_LINE_END = re.compile(r"(?<![ \t])[ \t]+\n")
# Where a cut is best made, each with the number of its characters that stay before the cut.
_BREAKS = (("\n\n", 2), ("\n", 1), (". ", 1), ("\u3002", 1), (" ", 0))


class Piece(NamedTuple):
    content: str | bytes
    """Text, or from a token file its ids as 32-bit integers."""
    continues: bool = False
    """Whether it must not be kept without the piece before it."""


Keyed = tuple[int, str | bytes, int]
"""A piece's hash, its content, and its place in its document."""


def tidy(text: str) -> str:
    """The same for a text however it was saved: one kind of line end, no spaces before one, and accents composed."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\xa0", " "))
    if "\n" in text and (" \n" in text or ("\t" in text and "\t\n" in text)):
        text = _SPACES_AT_LINE_END.sub("\n", text)
    return text


def cut(text: str, limit: int) -> list[str]:
    """Parts of at most `limit` characters that join to `text`, each ending at the best break in its second half."""
    parts, start = [], 0
    while len(text) - start > limit:
        end = start + limit
        for mark, kept in _BREAKS:
            if (found := text.rfind(mark, start + limit // 2 + 1, end)) >= 0:
                end = found + kept
                break
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]


def split_long_text(text: str) -> list[str]:
    return cut(text.lstrip("\n"), _LONGEST_DOCUMENT)


def keyed_pieces(documents: Iterable[str]) -> Generator[Keyed]:
    for document in documents:
        text = tidy(document)
        for part in split_long_text(text) if len(text) > _LONGEST_DOCUMENT else (text,):
            if not (part := part.rstrip().lstrip("\n")):
                continue
            # One space is padding; more is indentation.
            if part[0] == " " and not part[1].isspace():
                part = part[1:]
            try:
                key = xxh3_64_intdigest(part.encode())
            except UnicodeEncodeError:  # JSON allows half a character
                key = xxh3_64_intdigest((part := part.encode(errors="replace").decode()).encode())
            if len(part) <= WHOLE_DOCUMENT_CHARACTERS:
                yield key, part + DOCUMENT_END, 0
            else:
                # Keyed by the whole, so that a passage which two documents share is not taken for a copy.
                for place, piece in enumerate(cut(part + DOCUMENT_END, PIECE_CHARACTERS)):
                    yield xxh3_64_intdigest(place.to_bytes(4), key), piece, place


def in_order(keyed: Iterable[Keyed]) -> Generator[Piece]:
    """Each document once, as it is stored."""
    seen: set[int] = set()
    for key, content, place in keyed:
        if key not in seen or len(content) < _SHORTEST_COPY:
            seen.add(key)
            yield Piece(content, bool(place % _LINKED_PIECES))


def mixed(read: Callable[[], Iterable[Keyed]], size: int) -> Generator[Piece]:
    """Each document once, in the order of the pieces' hashes, so that any run of them is a sample of the whole.

    One pass over `read()` keeps the first `size` characters or bytes. If more are wanted, it is read again.
    """
    last = -1
    while True:
        sample, is_all = _lowest_hashes(read(), last, size)
        last, size = sample[-1][0] if sample else last, 2 * size
        sample.reverse()
        while sample:
            content = sample.pop()[1]
            if not isinstance(content, str):
                yield Piece(content)
            elif content := content.rstrip():
                yield Piece(content.lstrip("\n") + DOCUMENT_END)
        if is_all:
            return


def _lowest_hashes(keyed: Iterable[Keyed], above: int, size: int) -> tuple[list[tuple[int, str | bytes]], bool]:
    """The pieces whose hashes come next after `above`, in order, and whether no others follow them."""
    kept: dict[int, str | bytes] = {}
    held, below = 0, 1 << 64
    for key, content, _ in keyed:
        if above < key < below and key not in kept:
            kept[key] = content
            held += len(content)
            if held > 1.25 * size:
                for below in sorted(kept, reverse=True):
                    held -= len(kept.pop(below))
                    if held <= size:
                        break
    return sorted(kept.items(), key=itemgetter(0)), below == 1 << 64
