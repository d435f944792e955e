"""From a stream of pieces to a tokenizer and two splits that share no passage.

Validation is chosen from the start of the stream and the tokenizer's sample follows it, so neither depends on how
many training tokens are wanted. Training is the rest, less each piece that shares a passage with validation.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, count, islice, pairwise
from typing import NamedTuple

import numpy as np

from dropout_decay.data.tokens.leaks import RUN_TOKENS, Mask, Passages, RunFinder, join
from dropout_decay.data.tokens.pieces import DOCUMENT_END, Piece, cut
from dropout_decay.data.tokens.tokenizer import Tokenizer, Tokens, token_dtype

_BATCH_CHARACTERS = 1 << 18
# Of training text, on which the cost of a validation split is tried out.
_TRIAL_CHARACTERS = 1 << 20
_LONGEST_WORD = 1024  # bounds BPE's training on text without spaces
# A passage that many pieces hold, such as a licence, would bar them all from training if validation held it too.
# Each step is the most pieces that may hold a passage of validation, and the share of training that it must spare.
_STEPS = ((math.inf, 0.9), (16, 0.25), (4, 0.25), (1, 0.0))
# Leaving out more pieces than this would make validation unlike training, so they are shortened instead.
_MOST_LEFT_OUT = 0.25
_LEAST_USABLE = 0.2
# Past this many tokens set aside for each one kept, reading on is hopeless.
_MOST_SET_ASIDE = 50
_MOST_ATTEMPTS = 4


@dataclass(frozen=True)
class Splits:
    train: Tokens
    val: Tokens


class Built(NamedTuple):
    tokenizer: Tokenizer
    splits: Splits
    set_aside_tokens: int


class _Batch(NamedTuple):
    tokens: list[Tokens]
    continues: Mask

    def part(self, start: int, stop: int | None = None) -> _Batch:
        return _Batch(self.tokens[start:stop], self.continues[start:stop])

    @property
    def lengths(self) -> Tokens:
        return np.fromiter(map(len, self.tokens), np.intp, len(self.tokens))


class _Validation(NamedTuple):
    tokens: Tokens
    passages: Passages
    n_pieces: int
    """Of the stream, used or left out."""
    set_aside_tokens: int


def tokenizer_sample_characters(vocab_size: int) -> int:
    return min(max(vocab_size << 10, 1 << 20), 1 << 26)


def characters_for(n_tokens: int, vocab_size: int) -> int:
    """A generous guess."""
    return int(n_tokens * min(max(1.25 * (math.log2(vocab_size) - 7), 2.5), 6.5))


def split_and_encode(
    pieces: Iterator[Piece],
    tokenizer: Tokenizer | None,
    *,
    vocab_size: int,
    train_tokens: int,
    val_tokens: int,
    advance: Callable[[int], None] = lambda _: None,
) -> Built:
    """Read no more than the splits need. They come back short if the pieces run out.

    Where validation ends depends on the tokenizer, which must not have seen it. So a guess is reserved, the
    tokenizer is trained on what follows, and more is reserved if that was not enough.
    """
    sample_size = _TRIAL_CHARACTERS if tokenizer else tokenizer_sample_characters(vocab_size)
    head = _take(pieces, characters_for(val_tokens, vocab_size))
    reserved = len(head)
    head += _take(pieces, sample_size)
    if _size(head[reserved:]) < sample_size:
        # In a small corpus the guess would starve the tokenizer.
        reserved = min(reserved, len(head) // 2)
    while True:
        chosen = tokenizer or _train_tokenizer(_take(iter(head[reserved:]), sample_size), vocab_size)
        pool = _encode(chosen, head[:reserved] + _take(iter(head[reserved:]), _TRIAL_CHARACTERS))
        can_grow = reserved < len(head) - 1
        val = _choose_validation(chosen, pool, reserved, val_tokens, can_grow)
        if len(val.tokens) == val_tokens or not can_grow:
            break
        wanted = math.ceil((reserved + 1) * 1.1 * val_tokens / max(len(val.tokens), val_tokens / 4))
        head += islice(pieces, max(0, wanted - len(head)))
        head += _take(pieces, sample_size - _size(head[wanted:]))
        reserved = min(wanted, len(head) - 1)
    advance(len(val.tokens))
    rest = chain(head[len(pool.tokens) :], pieces)
    batches = (_encode(chosen, batch) for batch in iter(lambda: _take(rest, _BATCH_CHARACTERS), []))
    train, set_aside = _fill_training(chain([pool.part(val.n_pieces)], batches), val.passages, train_tokens, advance)
    dtype = token_dtype(vocab_size)
    return Built(chosen, Splits(train.astype(dtype), val.tokens.astype(dtype)), val.set_aside_tokens + set_aside)


def _size(pieces: Iterable[Piece]) -> int:
    return sum(len(piece.content) for piece in pieces)


def _take(pieces: Iterator[Piece], characters: int) -> list[Piece]:
    taken = []
    while characters > 0 and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        characters -= len(piece.content)
    return taken


def _train_tokenizer(sample: Sequence[Piece], vocab_size: int) -> Tokenizer:
    return Tokenizer.train([part for piece in sample for part in cut(str(piece.content), _LONGEST_WORD)], vocab_size)


def _encode(tokenizer: Tokenizer, pieces: Sequence[Piece]) -> _Batch:
    tokens: list[Tokens] = []
    remaining = iter(pieces)
    while contents := [piece.content for piece in _take(remaining, _BATCH_CHARACTERS)]:
        tokens += (np.frombuffer(content, "<u4") for content in contents if isinstance(content, bytes))
        ids = tokenizer.encode_batch([content for content in contents if isinstance(content, str)])
        tokens += (np.array(of_piece, np.uint32) for of_piece in ids)
    return _Batch(tokens, np.array([piece.continues for piece in pieces], bool))


def _with_what_follows(is_left_out: Mask, continues: Mask) -> Mask:
    """Once a piece is left out, so are those that continue it."""
    places = np.arange(len(continues))
    latest_left_out = np.maximum.accumulate(np.where(is_left_out, places, -1))
    return np.asarray(latest_left_out >= np.maximum.accumulate(np.where(continues, 0, places)))


def _longest_clear_stretch(tokens: Tokens, is_covered: Mask, ending: Tokens) -> Tokens:
    edges = [-1, *np.flatnonzero(is_covered).tolist(), len(tokens)]
    before, stop = max(pairwise(edges), key=lambda pair: pair[1] - pair[0])
    if stop - before <= min(RUN_TOKENS, len(tokens)) / 2:
        return tokens[:0]
    return tokens[before + 1 :] if stop == len(tokens) else np.concatenate([tokens[before + 1 : stop], ending])


def _clear_of(common: Passages, candidates: _Batch, ending: Tokens) -> list[Tokens]:
    """Each candidate whole, or nothing of it, or if that would leave out too many, one unbroken stretch of it."""
    tokens, owners = join(candidates.tokens)
    is_covered, lengths = common.cover(tokens), candidates.lengths
    holds_common = np.bincount(owners[is_covered], minlength=len(lengths)) > 0
    is_left_out = _with_what_follows(holds_common, candidates.continues)
    if lengths[is_left_out].sum() <= _MOST_LEFT_OUT * len(tokens):
        return [
            piece[:0] if left_out else piece for piece, left_out in zip(candidates.tokens, is_left_out, strict=True)
        ]
    return [
        _longest_clear_stretch(piece, covered, ending) if covered.any() else piece
        for piece, covered in zip(candidates.tokens, np.split(is_covered, np.cumsum(lengths)), strict=False)
    ]


def _choose_validation(
    tokenizer: Tokenizer, pool: _Batch, n_candidates: int, val_tokens: int, can_grow: bool
) -> _Validation:
    """The first candidates, under the mildest of `_STEPS` that spares enough of the pieces after them."""
    finder, candidates = RunFinder(tokenizer.spellings()), pool.part(0, n_candidates)
    frequencies, lengths = cache(lambda: finder.by_frequency(pool.tokens)), pool.lengths
    ending = np.array(tokenizer.encode(DOCUMENT_END), np.uint32)
    tried: list[tuple[float, _Validation]] = []
    for most_holders, least_spared in _STEPS:
        usable = candidates.tokens
        if tried:
            hashes, holders = frequencies()
            usable = _clear_of(Passages(finder, hashes[holders > most_holders]), candidates, ending)
        ends = np.cumsum([0, *map(len, usable)])
        is_short = ends[-1] < val_tokens
        if tried and (ends[-1] < _LEAST_USABLE * lengths[:n_candidates].sum() or (is_short and not can_grow)):
            break
        n_used = min(int(np.searchsorted(ends, val_tokens)), n_candidates)
        tokens = join(usable[:n_used])[0][:val_tokens]
        set_aside = max(0, int(lengths[:n_used].sum() - ends[n_used]))
        validation = _Validation(tokens, finder.passages(tokens), n_used, set_aside)
        others = pool.part(n_used)
        lost = others.lengths[_sharing(validation.passages, others, tokens[:0])].sum()
        tried.append((1 - lost / max(1, int(others.lengths.sum())), validation))
        if tried[-1][0] >= least_spared:
            break
    return max(tried, key=lambda attempt: attempt[0])[1]


def _sharing(passages: Passages, batch: _Batch, before: Tokens) -> Mask:
    """The pieces to set aside, so that `before` and the others, end to end, hold none of the passages."""
    is_left_out = np.zeros(len(batch.tokens), bool)
    for attempt in count():
        kept = np.flatnonzero(~is_left_out)
        tokens, owners = join([before, *(batch.tokens[index] for index in kept)])
        found = passages.find(tokens)
        # A run across two pieces counts against the one that has most of it. If that is `before`, which must stay,
        # other pieces are tried after it, but not all: they may all begin alike.
        holders = owners[(found.first + found.last) // 2]
        if attempt < _MOST_ATTEMPTS:
            holders = np.where(holders, holders, owners[found.last])
        if not holders.any():
            break
        is_left_out[kept[holders[holders > 0] - 1]] = True
        is_left_out = _with_what_follows(is_left_out, batch.continues)
    return is_left_out


def _fill_training(
    batches: Iterable[_Batch], validation: Passages, wanted: int, advance: Callable[[int], None]
) -> tuple[Tokens, int]:
    """The first `wanted` tokens that may be trained on, and how many were set aside on the way."""
    before: Tokens = np.empty(0, np.uint32)
    arrays, n_kept, n_set_aside, follows_a_gap = [before], 0, 0, False
    for batch in batches:
        if follows_a_gap:
            n_orphans = int(np.argmin(np.append(batch.continues, False)))
            n_set_aside += int(batch.lengths[:n_orphans].sum())
            batch = batch.part(n_orphans)
        if not batch.tokens:
            continue
        is_left_out, lengths = _sharing(validation, batch, before), batch.lengths
        is_reached = np.cumsum(lengths * ~is_left_out) < wanted - n_kept
        tokens = join([batch.tokens[index] for index in np.flatnonzero(~is_left_out)])[0][: wanted - n_kept]
        arrays.append(tokens.astype(np.min_scalar_type(tokens.max(initial=0))))
        before, follows_a_gap = np.concatenate([before, tokens])[-8 * RUN_TOKENS :], bool(is_left_out[-1])
        n_kept, n_set_aside = n_kept + len(tokens), n_set_aside + int(lengths[is_left_out & is_reached].sum())
        advance(len(tokens))
        if n_kept == wanted or n_set_aside > _MOST_SET_ASIDE * (n_kept + _BATCH_CHARACTERS):
            break
    return np.concatenate(arrays[1:] or arrays), n_set_aside
