"""Telling whether two corpora share text, from a bounded sample of hashes of their passages."""

import hashlib
import heapq
import re
from collections.abc import Iterable, Iterator
from typing import SupportsInt

MAX_PASSAGE_HASHES = 50_000
# Long enough that headings, stock phrases and most quotations do not count as shared text.
PASSAGE_CHARACTERS = 200
MIN_PARAGRAPH_CHARACTERS = 80
# Rulers and the borders of tables are long, but say nothing.
_MIN_DISTINCT_CHARACTERS = 10
_LINE_OR_SENTENCE_END = re.compile(r"\n|(?<=[.!?\u3002]) ")


def hash_passages(texts: Iterable[str]) -> list[int]:
    """The smallest 64-bit hashes, sorted. Every corpus keeps the same end, so samples can be intersected."""
    smallest: list[int] = []
    for text in texts:
        hashes = {
            int.from_bytes(hashlib.blake2b(passage.encode(), digest_size=8).digest())
            for passage in _passages(text)
            if len(set(passage)) >= _MIN_DISTINCT_CHARACTERS
        }
        smallest = heapq.nsmallest(MAX_PASSAGE_HASHES, hashes.union(smallest))
    return smallest


def shared_passages(a: Iterable[SupportsInt], b: Iterable[SupportsInt]) -> int:
    """How many passages two samples have in common."""
    return len(set(map(int, a)).intersection(map(int, b)))


def _passages(text: str) -> Iterator[str]:
    """What follows each start of a line or sentence, however the text was wrapped or its documents joined."""
    units = [unit for part in _LINE_OR_SENTENCE_END.split(text) if (unit := " ".join(part.split()))]
    flat = " ".join(units)
    start = 0
    for unit in units:
        if start + PASSAGE_CHARACTERS <= len(flat):
            yield flat[start : start + PASSAGE_CHARACTERS]
        start += len(unit) + 1
    # Those passages run past the end of a short document, into a neighbour that may differ.
    for paragraph in text.split("\n\n"):
        if MIN_PARAGRAPH_CHARACTERS <= len(whole := " ".join(paragraph.split())) < PASSAGE_CHARACTERS:
            yield whole
