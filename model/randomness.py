"""Random numbers as functions of (seed, step), so that history and stack-mates change nothing."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]


def derive(keys: Keys, counters: Keys | int) -> Keys:
    """Independent 64-bit keys, one for each counter: SplitMix64's output at that position."""
    bits = keys + (np.atleast_1d(counters).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> 31), dtype=np.uint64)


def _step_keys(seeds: Sequence[int], steps: range, purpose: int) -> Keys:
    streams = derive(derive(np.array(seeds, dtype=np.uint64), 0), purpose)
    return derive(streams, np.array(steps, dtype=np.uint64)[:, None])


def dropout_keys(seeds: Sequence[int], steps: range) -> Keys:
    """[steps, members]; each dropout site derives its own noise from these."""
    return _step_keys(seeds, steps, purpose=0)


def batch_starts(seeds: Sequence[int], steps: range, batch_size: int, n_positions: int) -> NDArray[np.int64]:
    """[steps, members, batch], uniform over `n_positions`, with replacement."""
    keys = derive(_step_keys(seeds, steps, purpose=1)[..., None], np.arange(batch_size, dtype=np.uint64))
    return (keys % np.uint64(n_positions)).astype(np.int64)


def shuffled_starts(
    seeds: Sequence[int], steps: range, batch_size: int, block_size: int, cap: int
) -> NDArray[np.int64]:
    """[steps, members, batch], in epochs. Each cuts the prefix into blocks from a new offset, and shuffles them."""
    n_blocks = max(1, cap // block_size - 1)
    draws = range(steps.start * batch_size, steps.stop * batch_size)
    epochs = range(draws.start // n_blocks, (draws.stop - 1) // n_blocks + 1)
    by_seed = {}
    for seed in set(seeds):
        keys = derive(_step_keys([seed], epochs, purpose=2), cap)
        offsets = (keys % np.uint64(cap - n_blocks * block_size)).astype(np.int64)
        starts = offsets + block_size * np.argsort(derive(keys, np.arange(n_blocks, dtype=np.uint64)))
        by_seed[seed] = starts.ravel()[draws.start - epochs.start * n_blocks :][: len(draws)].reshape(-1, batch_size)
    return np.stack([by_seed[seed] for seed in seeds], 1)
