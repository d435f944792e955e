"""Which windows of tokens a loss is taken on. They depend on the protocol alone, so all runs share them."""

import numpy as np
from numpy.typing import NDArray

from dropout_decay.model.protocol import Protocol

Starts = NDArray[np.int64]


def spread_windows(protocol: Protocol, region: range, n_batches: int) -> Starts:
    """[n_batches, batch size] starts of windows spread evenly across `region`, and wholly inside it."""
    last = region.stop - protocol.block_size - 1
    starts = np.linspace(region.start, last, n_batches * protocol.batch_size).astype(np.int64)
    return starts.reshape(n_batches, protocol.batch_size)


def selection_half(protocol: Protocol) -> range:
    """The validation tokens on which anything may be chosen."""
    return range(protocol.val_tokens // 2)


def claim_half(protocol: Protocol) -> range:
    """The validation tokens kept for a holdout's claim."""
    return range(protocol.val_tokens // 2, protocol.val_tokens)
