"""Telling whether two corpora share text, from bounded samples of hashes of their passages and lines."""

import hashlib
import heapq
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

lazy import numpy as np

lazy from dropout_decay.data.tokens.leaks import hash_runs

MAX_HASHES = 50_000
# Long enough that headings, stock phrases and most quotations do not count as shared text.
PASSAGE_CHARACTERS = 200
MIN_PARAGRAPH_CHARACTERS = 80
# In a script without spaces a letter says about as much as three of ours.
UNSPACED_PASSAGE_LETTERS = 64
MIN_LINE_BYTES = 12
# Rulers and the borders of tables are long, but say nothing.
_MIN_DISTINCT_CHARACTERS = 10
_LINE_OR_SENTENCE_END = re.compile(r"\n|(?<=[.!?\u3002]) ")


class TextSample(NamedTuple):
    """The smallest 64-bit hashes, sorted. Every corpus keeps the same end, so samples can be intersected."""

    passages: list[int]
    """Any one of these in two corpora shows a shared document."""
    unspaced: list[int]
    """The same, of text without spaces."""
    lines: list[int]
    """Unrelated corpora share a few of these, such as "Thank you very much."."""
    share_in_prose: float
    """Of the text, in paragraphs with spaces that are long enough to be passages."""
    share_sampled: float
    """Of the text, in units that are long enough to be passages or lines."""


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


def sample_text(texts: Iterable[str]) -> TextSample:
    passages: set[int] = set()
    unspaced: set[int] = set()
    lines: set[int] = set()
    total = in_prose = sampled = 0
    for text in texts:
        passages.update(_hash(passage) for passage in _passages(text) if len(set(passage)) >= _MIN_DISTINCT_CHARACTERS)
        for paragraph in text.split("\n\n"):
            size, is_unspaced = len(paragraph.strip()), 20 * paragraph.count(" ") < len(paragraph)
            if is_unspaced:
                unspaced.update(_unspaced_passages(paragraph))
            # An indented line is part of something larger, such as a function.
            units = [
                " ".join(line.casefold().split()) for line in paragraph.split("\n") if not line.startswith(("  ", "\t"))
            ]
            units = [unit for unit in units if len(unit.encode(errors="replace")) >= MIN_LINE_BYTES]
            lines.update(map(_hash, units))
            is_prose = size >= MIN_PARAGRAPH_CHARACTERS and not is_unspaced
            total, in_prose = total + size, in_prose + size * is_prose
            sampled += size if size >= MIN_PARAGRAPH_CHARACTERS else sum(map(len, units))
        for hashes in (passages, unspaced, lines):
            if len(hashes) > 2 * MAX_HASHES:
                hashes.intersection_update(heapq.nsmallest(MAX_HASHES, hashes))
    smallest = [sorted(hashes)[:MAX_HASHES] for hashes in (passages, unspaced, lines)]
    return TextSample(smallest[0], smallest[1], smallest[2], in_prose / (total or 1), sampled / (total or 1))


def shared_share(a: Sequence[int], b: Sequence[int]) -> float:
    """The share of the smaller corpus that is in the other, among the hashes that both samples reach."""
    reach = min((sample[-1] for sample in (a, b) if len(sample) >= MAX_HASHES), default=1 << 64)
    first, second = ({value for value in sample if value <= reach} for sample in (a, b))
    return len(first & second) / max(1, min(len(first), len(second)))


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


def _unspaced_passages(paragraph: str) -> list[int]:
    """Such text may have no mark at which a passage starts, so a sixteenth of its runs is chosen by hash."""
    letters = re.sub(r"[\W_]+", "", paragraph)
    if len(letters) < UNSPACED_PASSAGE_LETTERS or len(set(letters)) < 3:
        return []
    hashes = hash_runs(np.frombuffer(letters.encode("utf-32-le", "replace"), "<u4"), UNSPACED_PASSAGE_LETTERS)
    return [int(hashes.min()), *hashes[hashes >> np.uint64(32) & np.uint64(15) == 0].tolist()]
