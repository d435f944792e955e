"""How hard a corpus is to predict, measured without training."""

import bz2

from dropout_decay.data.tokens.tokenizer import Tokenizer, Tokens

# A compressor does better on more text, so every corpus is given the same amount.
SAMPLE_BYTES = 1 << 17


def measure_difficulty(tokenizer: Tokenizer, val: Tokens) -> float:
    """Compressed bits per byte. The second half of the validation split is kept for a holdout's claim."""
    n_tokens = min(max(1, len(val) // 2), SAMPLE_BYTES)  # a token is at least a byte
    sample = tokenizer.decode(val[:n_tokens]).encode()[:SAMPLE_BYTES]
    return 8 * len(bz2.compress(sample)) / len(sample)
