"""Finding the passages that two streams of tokens share.

A passage is a run of 32 tokens, which is what a model can memorise. Wrapping or quoting a text changes its tokens,
so a run of 64 letters and digits in those tokens is a passage too, whatever stands between them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dropout_decay.data.tokens.tokenizer import Tokens

RUN_TOKENS = 32
RUN_LETTERS = 64
_BLOCK_TOKENS = 1 << 15  # so that the passes over a block stay in the processor's cache
_MOST_FILTER_BITS = 26
# One run of letters in eight is chosen by its hash, which misses a passage of 100 letters less than 1% of the time.
_CHOSEN_BELOW = np.uint64(1 << 61)
_MULTIPLIER = 0x9E3779B97F4A7C15
# A character of UTF-8 is told from others by the bytes after its first.
_NOT_LETTERS = bytes(byte for byte in range(256) if not (bytes([byte]).isalnum() or 0x80 <= byte < 0xC0))

Hashes = NDArray[np.uint64]
Places = NDArray[np.intp]
Mask = NDArray[np.bool_]


def hash_runs(symbols: NDArray[np.integer], length: int) -> Hashes:
    """A hash of the run that starts at each place. `length` is a power of two, which is reached by doubling."""
    hashes, reach = symbols.astype(np.uint64), 1
    hashes += np.uint64(1)
    while reach < length:
        joined = hashes[:-reach] * np.uint64(pow(_MULTIPLIER, reach, 1 << 64))
        joined += hashes[reach:]
        hashes, reach = joined, 2 * reach
    hashes *= np.uint64(_MULTIPLIER)
    return hashes


class Runs(NamedTuple):
    """Each run's hash, and the places of its first and last tokens."""

    hashes: Hashes
    first: Places
    last: Places


class RunFinder:
    def __init__(self, spellings: Sequence[bytes]) -> None:
        letters = [spelling.lower().translate(None, _NOT_LETTERS) for spelling in spellings]
        self._letters = np.frombuffer(b"".join(letters), np.uint8)
        self._lengths = np.array(list(map(len, letters)))
        self._ends = np.cumsum(self._lengths)

    def runs(self, tokens: Tokens) -> Iterator[Runs]:
        """Block by block. A run near the end of a block may come twice."""
        for start in range(0, len(tokens), _BLOCK_TOKENS):
            block = tokens[start : start + _BLOCK_TOKENS + 4 * RUN_LETTERS]
            places = np.arange(start, start + len(block))
            yield Runs(hash_runs(block, RUN_TOKENS), places[: 1 - RUN_TOKENS], places[RUN_TOKENS - 1 :])
            lengths = self._lengths.take(block)
            ends = np.cumsum(lengths)
            sources = np.repeat(self._ends.take(block) - ends, lengths)
            sources += np.arange(len(sources))
            hashes = hash_runs(self._letters.take(sources), RUN_LETTERS)
            chosen = np.flatnonzero(hashes < _CHOSEN_BELOW)
            first, last = (start + np.searchsorted(ends, chosen + reach, "right") for reach in (0, RUN_LETTERS - 1))
            yield Runs(hashes[chosen] * np.uint64(_MULTIPLIER), first, last)

    def passages(self, tokens: Tokens) -> Passages:
        return Passages(self, np.concatenate([np.empty(0, np.uint64), *(runs.hashes for runs in self.runs(tokens))]))

    def by_frequency(self, pieces: Sequence[Tokens]) -> tuple[Hashes, Places]:
        """The passages that begin in more than one of `pieces`, and in how many."""
        tokens, owners = join(pieces)
        shift = np.uint64(len(pieces).bit_length())
        hashes = np.concatenate([np.empty(0, np.uint64), *(runs.hashes for runs in self.runs(tokens))])
        hashes.sort()
        repeated = Passages(self, hashes[1:][hashes[1:] == hashes[:-1]])
        del hashes
        found = repeated.find(tokens)
        # The piece's number takes the place of a hash's lowest bits, so that one plain sort groups by both.
        pairs = np.unique(found.hashes >> shift << shift | owners[found.first].astype(np.uint64))
        groups, counts = np.unique(pairs >> shift, return_counts=True)
        candidates = np.unique(found.hashes)
        counts = counts[np.searchsorted(groups, candidates >> shift)]
        return candidates[counts > 1], counts[counts > 1]


class Passages:
    """A set of passages, to look for in other tokens."""

    def __init__(self, finder: RunFinder, hashes: Hashes) -> None:
        self._finder, self._hashes = finder, np.sort(hashes)
        # Nearly every run is ruled out by one look here, without a search.
        self._shift = np.uint64(64 - min(max(len(hashes).bit_length() + 4, 10), _MOST_FILTER_BITS))
        self._may_hold = np.zeros(1 << (64 - int(self._shift)), bool)
        self._may_hold[self._hashes >> self._shift] = True

    def find(self, tokens: Tokens) -> Runs:
        found = [Runs(np.empty(0, np.uint64), np.empty(0, np.intp), np.empty(0, np.intp))]
        for runs in self._finder.runs(tokens) if len(self._hashes) else ():
            places = np.flatnonzero(self._may_hold.take((runs.hashes >> self._shift).view(np.intp)))
            places = places[np.argsort(runs.hashes[places])]  # a search for sorted keys misses the cache less
            hashes = runs.hashes[places]
            places = places[self._hashes.take(np.searchsorted(self._hashes, hashes), mode="clip") == hashes]
            found.append(Runs(hashes=runs.hashes[places], first=runs.first[places], last=runs.last[places]))
        hashes, first, last = map(np.concatenate, zip(*found, strict=True))
        return Runs(hashes, first, last)

    def cover(self, tokens: Tokens) -> Mask:
        """Which of the tokens lie in one of the passages."""
        _, first, last = self.find(tokens)
        size = len(tokens) + 1
        return np.cumsum(np.bincount(first, minlength=size) - np.bincount(last + 1, minlength=size))[:-1] > 0


def join(pieces: Sequence[Tokens]) -> tuple[Tokens, Places]:
    """The pieces end to end, and for each token the number of its piece."""
    lengths = np.fromiter(map(len, pieces), np.intp, len(pieces))
    return np.concatenate([np.empty(0, np.uint32), *pieces]), np.repeat(np.arange(len(pieces)), lengths)
