"""Counting the tokens in a trainer's batches and in its dataset."""

import random
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_MOST_EXAMPLES_READ = 1024
_PAIRS_COMPARED = 8
_SHORTEST_OVERLAP = 8


class Tokens(NamedTuple):
    """Padding may or may not be in a user's own figure."""

    real: float
    padded: float

    def times(self, factor: float) -> Tokens:
        return Tokens(self.real * factor, self.padded * factor)


def _token_ids(batch: Any) -> Tensor | None:
    if isinstance(batch, Mapping):
        batch = batch["input_ids"] if "input_ids" in batch else list(batch.values())
    if isinstance(batch, tuple | list):
        return _token_ids(batch[0]) if batch else None
    return batch if isinstance(batch, Tensor) and batch.ndim == 2 and not batch.is_floating_point() else None


def tokens_in(batch: Any) -> Tokens | None:
    """None if it does not begin with token ids."""
    if (ids := _token_ids(batch)) is None:
        return None
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    has_mask = isinstance(mask, Tensor) and mask.shape == ids.shape
    return Tokens(int(mask.count_nonzero()) if has_mask else ids.numel(), ids.numel())  # type: ignore[union-attr]


@contextmanager
def _leaving_randomness_alone() -> Iterator[None]:
    """A dataset or a collator may draw numbers, and a resumed run must find the generators as they were saved."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


class Examples:
    """A loader's dataset, as its collator shows it to the model."""

    def __init__(self, dataset: Any, collate: Any, indices: Sequence[int], batch_size: int) -> None:
        self._dataset, self._collate, self._indices, self._batch_size = dataset, collate, indices, batch_size

    @classmethod
    def of(cls, loader: Any, batch_size: int | None) -> Examples | None:
        """None for a dataset that cannot be read without using it up."""
        dataset, collate = getattr(loader, "dataset", None), getattr(loader, "collate_fn", None)
        is_iterable = isinstance(dataset, torch.utils.data.IterableDataset)
        if is_iterable or not (isinstance(dataset, Sized) and len(dataset) and collate and batch_size):
            return None
        indices = getattr(getattr(loader, "sampler", None), "indices", None)
        return cls(dataset, collate, indices if isinstance(indices, Sized) else range(len(dataset)), batch_size)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self._indices)

    def _batch(self, places: Sequence[int]) -> Any:
        with _leaving_randomness_alone():
            try:
                return self._collate([self._dataset[int(self._indices[place])] for place in places])
            except LookupError, TypeError, ValueError:  # such as a sampler that gives keys of another kind
                return None

    def tokens_each(self, n_examples: int) -> Tokens | None:
        """The mean among the first so many, from a sample if they are many."""
        places = random.Random(0).sample(range(n_examples), min(n_examples, _MOST_EXAMPLES_READ))
        real = padded = 0.0
        for first in range(0, len(places), self._batch_size):
            if not (tokens := tokens_in(self._batch(places[first : first + self._batch_size]))):
                return None
            real, padded = real + tokens.real, padded + tokens.padded
        return Tokens(real, padded).times(1 / len(places))

    def unique_tokens(self, n_examples: int) -> Tokens | None:
        """Among the first so many. Windows that slide over one text share their tokens."""
        if not (each := self.tokens_each(n_examples)):
            return None
        firsts = range(0, n_examples - 1, max(1, n_examples // _PAIRS_COMPARED))
        if any(self._ids(first) != self._ids(first) for first in firsts):
            return None  # it draws its examples at random, from a text of any size
        strides = {_stride(self._ids(first), self._ids(first + 1)) for first in firsts}
        if len(strides) == 1 and (stride := strides.pop()):
            return Tokens(each.real + stride * (n_examples - 1), each.padded * n_examples)
        return each.times(n_examples)

    def _ids(self, place: int) -> list[int]:
        batch = self._batch([place])
        ids = _token_ids(batch)
        if ids is None:
            return []
        # A collator may mask inputs at random, and then keeps the originals as labels.
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if isinstance(labels, Tensor) and labels.shape == ids.shape:
            ids = torch.where(labels >= 0, labels, ids)
        return ids[0].tolist()


def _stride(one: list[int], following: list[int]) -> int | None:
    shifts = range(1, len(one) - _SHORTEST_OVERLAP + 1)
    return next((shift for shift in shifts if one[shift:] == following[:-shift]), None)
