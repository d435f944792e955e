"""From a stream of text to a tokenizer and two disjoint runs of tokens.

Validation comes first in the text and the tokenizer's sample follows it, so neither depends on how
many training tokens are wanted.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from dropout_decay.data.passages import cut_at_spaces, drop_repeats, split_passages
from dropout_decay.data.tokenizer import Tokenizer, Tokens, token_dtype

# Small pieces waste little where validation ends, and bound BPE's work on text without spaces.
_PIECE_CHARACTERS = 1024
_BATCH_CHARACTERS = 1 << 18


@dataclass(frozen=True)
class Splits:
    train: Tokens
    val: Tokens


def tokenizer_sample_characters(vocab_size: int) -> int:
    return min(max(vocab_size << 10, 1 << 20), 1 << 26)


def split_and_encode(
    text: Iterable[str],
    *,
    vocab_size: int,
    train_tokens: int,
    val_tokens: int,
    advance: Callable[[int], None],
) -> tuple[Tokenizer, Splits]:
    """Read no more text than the splits need. They come back short if it runs out."""
    passages = drop_repeats(split_passages(text))
    pieces = (piece for passage in passages for piece in cut_at_spaces(passage, _PIECE_CHARACTERS))
    tokenizer, val, rest = _fit_tokenizer(pieces, vocab_size, val_tokens)
    advance(len(val))
    train, _ = _encode(tokenizer, rest, train_tokens, advance)
    return tokenizer, Splits(train, val)


def _fit_tokenizer(pieces: Iterator[str], vocab_size: int, val_tokens: int) -> tuple[Tokenizer, Tokens, Iterator[str]]:
    """The tokenizer, the validation tokens, and the pieces that follow them.

    Where validation ends depends on the tokenizer, which must not have seen it. So reserve a
    generous guess, train on what follows, and reserve more if validation reached past the guess.
    """
    sample_size = tokenizer_sample_characters(vocab_size)
    characters_per_token = min(max(math.log2(vocab_size) - 7, 2), 6)
    head = _take(pieces, int(val_tokens * characters_per_token))
    reserved = len(head)
    head += _take(pieces, sample_size)
    if sum(map(len, head[reserved:])) < sample_size:
        # In a small corpus the guess would starve the tokenizer.
        reserved = min(reserved, len(head) // 2)
    while True:
        tokenizer = Tokenizer.train(_take(islice(head, reserved, None), sample_size), vocab_size)
        val, used = _encode(tokenizer, chain(head.copy(), _recorded(pieces, head)), val_tokens)
        if used > reserved:
            head += _take(pieces, sample_size)
        # If validation took every piece, the corpus is too short whatever the tokenizer.
        if used <= reserved or used == len(head):
            return tokenizer, val, chain(islice(head, used, None), pieces)
        reserved = min(used + used // 50, len(head) - 1)


def _recorded(pieces: Iterator[str], record: list[str]) -> Iterator[str]:
    for piece in pieces:
        record.append(piece)
        yield piece


def _take(pieces: Iterator[str], characters: int) -> list[str]:
    taken = []
    while characters > 0 and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        characters -= len(piece)
    return taken


def _encode(
    tokenizer: Tokenizer, pieces: Iterator[str], count: int, advance: Callable[[int], None] = lambda _: None
) -> tuple[Tokens, int]:
    """The first `count` tokens, and the number of pieces that they come from."""
    dtype = token_dtype(tokenizer.vocab_size)
    arrays = [np.empty(0, dtype)]
    used = 0
    while count > 0 and (batch := _take(pieces, _BATCH_CHARACTERS)):
        tokens: list[int] = []
        for encoded in tokenizer.encode_batch(batch):
            if len(tokens) < count:
                tokens += encoded
                used += 1
        arrays.append(np.array(tokens[:count], dtype))
        count -= len(arrays[-1])
        advance(len(arrays[-1]))
    return np.concatenate(arrays), used
